// The part of the CUDA driver that our launcher and Triton call. Python loads modules and runs kernels: see driver.py.
#include <cstdio>
#include <cstring>

#include "tensor_map.h"

using namespace strata;

namespace {

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };
enum { POINTER_MEMORY_TYPE = 2, DEVICE_MEMORY = 2, DEEPEST = 64 };

// As `_Config` in driver.py.
struct Config {
  u32 grid[3], block[3], shared;
  void *stream, *attributes;
  u32 attribute_count;
};

// As `_Answers` in driver.py. A function that fails leaves its reason with `strata_explain`.
struct Answers {
  int version;
  const char *name;
  int (*attribute)(int which, int *value);
  int (*load)(const char *image, u64 *module);
  int (*find)(u64 module, const char *name, u64 *function);
  int (*function_attribute)(u64 function, int which, int *value);
  int (*set_function_attribute)(u64 function, int which, int value);
  int (*occupancy)(u64 function, int threads, u64 shared, int *blocks);
  int (*launch)(const Config *config, u64 function, void **parameters);
} answers;

void *const CONTEXT = &answers;
thread_local void *contexts[DEEPEST];
thread_local int depth;
thread_local char reason[4096];

int refuse(int status, const char *why) { return snprintf(reason, sizeof reason, "%s", why), status; }
int check_device(int device) { return device ? refuse(INVALID_DEVICE, "the simulator has one GPU") : 0; }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void strata_answer_with(const Answers *given) { answers = *given; }
void strata_explain(const char *why) { refuse(0, why); }

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int *version) { return *version = answers.version, 0; }
int cuGetErrorName(int, const char **name) { return *name = reason, 0; }
int cuGetErrorString(int, const char **text) { return *text = reason, 0; }

int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, check_device(ordinal); }
int cuDeviceGetName(char *name, int size, int device) {
  return snprintf(name, size, "%s", answers.name), check_device(device);
}
int cuDeviceGetAttribute(int *value, int which, int device) {
  return check_device(device) ?: answers.attribute(which, value);
}

int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = CONTEXT, check_device(device); }
int cuCtxGetCurrent(void **context) { return *context = contexts[depth], 0; }
int cuCtxSetCurrent(void *context) { return contexts[depth] = context, 0; }
int cuCtxGetDevice(int *device) { return *device = 0, contexts[depth] ? 0 : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(void *context) {
  return depth + 1 == DEEPEST ? INVALID_CONTEXT : (contexts[++depth] = context, 0);
}
int cuCtxPopCurrent_v2(void **context) { return depth ? (*context = contexts[depth--], 0) : INVALID_CONTEXT; }
int cuCtxGetLimit(u64 *value, int) { return *value = ~0ull, 0; }
int cuCtxSetLimit(int, u64) { return 0; }
int cuThreadExchangeStreamCaptureMode(int *) { return 0; }

int cuModuleLoadData(u64 *module, const char *image) { return answers.load(image, module); }
int cuModuleLoadDataEx(u64 *module, const char *image, unsigned, int *, void **) { return answers.load(image, module); }
int cuModuleUnload(u64) { return 0; }
int cuModuleGetFunction(u64 *function, u64 module, const char *name) { return answers.find(module, name, function); }
int cuFuncGetAttribute(int *value, int which, u64 function) {
  return answers.function_attribute(function, which, value);
}
int cuFuncSetAttribute(u64 function, int which, int value) {
  return answers.set_function_attribute(function, which, value);
}
int cuFuncSetCacheConfig(u64, int) { return 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, u64 function, int threads, u64 shared) {
  return answers.occupancy(function, threads, shared, blocks);
}
int cuLaunchKernelEx(const Config *config, u64 function, void **parameters, void **) {
  return answers.launch(config, function, parameters);
}
int cuLaunchKernel(u64 function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y, u32 block_z, u32 shared,
                   void *stream, void **parameters, void **) {
  Config config{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared, stream};
  return answers.launch(&config, function, parameters);
}

// The GPU's memory is the process's own.
int cuPointerGetAttribute(void *value, int which, u64 address) {
  if (which == POINTER_MEMORY_TYPE) return *static_cast<int *>(value) = DEVICE_MEMORY, 0;
  return *static_cast<u64 *>(value) = address, 0;
}

int cuTensorMapEncodeTiled(TensorMap *map, int type, unsigned rank, u64 address, const u64 *sizes, const u64 *strides,
                           const u32 *box, const u32 *steps, int interleave, int swizzle, int, int fill) {
  bool is_valid = rank >= 1 && rank <= MOST_AXES && address % 16 == 0;
  *map = {.address = address,
          .type = u8(type),
          .rank = u8(rank),
          .interleave = u8(interleave),
          .swizzle = u8(swizzle),
          .fills_with_nan = u8(fill)};
  for (unsigned axis = 0; is_valid && axis < rank; axis++) {
    map->sizes[axis] = sizes[axis];
    map->box[axis] = box[axis];
    map->steps[axis] = steps[axis];
    if (axis) map->strides[axis - 1] = strides[axis - 1];
    is_valid = sizes[axis] && box[axis] >= 1 && box[axis] <= 256 && !(axis && strides[axis - 1] % 16);
  }
  return is_valid ? 0
                  : refuse(INVALID_VALUE,
                           "a tensor map's address and strides must be multiples of 16, and its box 1 to 256 long");
}

int cuTensorMapReplaceAddress(TensorMap *map, u64 address) {
  return map->address = address,
         address % 16 ? refuse(INVALID_VALUE, "a tensor map's address must be a multiple of 16") : 0;
}
}
#pragma GCC visibility pop
