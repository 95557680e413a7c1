// A stand-in for the CUDA driver. It runs nothing, logs what it is asked, and refuses what a real driver would.
#define _GNU_SOURCE
#include <elf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NO_BINARY = 209 };
enum { INVALID_HANDLE = 400, NOT_FOUND = 500 };

static struct { int number, reported, enforced; } gpus[8];
static int gpu_count, version;
static FILE *log_file;
static __thread intptr_t stack[16];  // a context is its device's ordinal plus one
static __thread int depth;

typedef struct {
  char *image, name[1024];
  size_t size;
  int device, shared_limit, count, sizes[64];
} Function;

typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
  struct { unsigned id, padding, value[16]; } *attributes;
  unsigned attribute_count;
} Config;

void standin_start(const char *path, int driver) { log_file = fopen(path, "a"), version = driver, setlinebuf(log_file); }
void standin_add_gpu(int number, int reported, int enforced) {
  gpus[gpu_count].number = number, gpus[gpu_count].reported = reported, gpus[gpu_count++].enforced = enforced;
}

int cuInit(unsigned flags) { return fputs("{\"call\": \"init\"}\n", log_file), gpu_count ? 0 : NO_DEVICE; }
int cuDriverGetVersion(int *out) { return *out = version, 0; }
int cuGetErrorName(int status, const char **out) { return *out = "STAND_IN_ERROR", 0; }
int cuDeviceGetCount(int *out) { return *out = gpu_count, 0; }
int cuDeviceGet(int *out, int ordinal) { return *out = ordinal, ordinal < gpu_count ? 0 : INVALID_DEVICE; }
int cuDeviceGetName(char *out, int size, int device) { return snprintf(out, size, "Card %d", gpus[device].number), 0; }
int cuDeviceGetAttribute(int *out, int which, int device) {
  int number = gpus[device].number;
  if (which == 13 || which == 36 || which == 37) return *out = which == 37 ? 256 : 5000000, 0;  // kHz, or a bus's bits
  return *out = which == 75 ? number / 10 : which == 76 ? number % 10 : which == 97 ? gpus[device].reported : 40, 0;
}
int cuDevicePrimaryCtxRetain(intptr_t *out, int device) {
  return fprintf(log_file, "{\"call\": \"context\", \"device\": %d}\n", device), *out = device + 1, 0;
}
int cuCtxGetCurrent(intptr_t *out) { return *out = stack[depth], 0; }
int cuCtxGetDevice(int *out) { return *out = stack[depth] - 1, depth ? 0 : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(intptr_t context) { return stack[++depth] = context, 0; }
int cuCtxPopCurrent_v2(intptr_t *out) { return *out = stack[depth--], 0; }
int cuThreadExchangeStreamCaptureMode(int *mode) { return 0; }

// Each parameter has a record in the cubin: a four-byte tag, an index, its ordinal, its offset, and its size.
static void read_parameters(Function *function) {
  const Elf64_Ehdr *header = (void *)function->image;
  const Elf64_Shdr *sections = (void *)(function->image + header->e_shoff);
  for (int i = 0; i < header->e_shnum; i++) {
    if (strncmp(function->image + sections[header->e_shstrndx].sh_offset + sections[i].sh_name, ".nv.info.", 9)) continue;
    const unsigned char *at = (void *)(function->image + sections[i].sh_offset), *end = at + sections[i].sh_size;
    for (; at < end; at += 4 + (at[0] == 4 ? *(uint16_t *)(at + 2) : 0)) {
      if (at[0] != 4 || at[1] != 0x17) continue;
      function->sizes[*(uint16_t *)(at + 8)] = *(uint32_t *)(at + 12) >> 18;
      function->count++;
    }
  }
}

int cuModuleLoadDataEx(Function **out, const char *image, unsigned count, int *options, void **values) {
  if (!depth) return INVALID_CONTEXT;
  int device = stack[depth] - 1, gpu = gpus[device].number, is_ptx = memcmp(image, ELFMAG, SELFMAG) != 0, target;
  Function *function = *out = calloc(1, sizeof *function);
  const Elf64_Ehdr *header = (void *)image;
  function->size = is_ptx ? strlen(image) : header->e_shoff + header->e_shnum * header->e_shentsize;
  function->image = memcpy(malloc(function->size), image, function->size);
  function->device = device, function->shared_limit = 48 * 1024;
  if (is_ptx) {
    target = atoi(strstr(image, ".target sm_") + 11);
  } else {
    target = (header->e_ident[EI_ABIVERSION] >= 8 ? header->e_flags >> 8 : header->e_flags) & 0xff;
    read_parameters(function);
  }
  if (target > gpu || (!is_ptx && target / 10 != gpu / 10)) return NO_BINARY;
  fprintf(log_file, "{\"call\": \"load\", \"device\": %d, \"ptx\": %d, \"target\": %d}\n", device, is_ptx, target);
  return 0;
}

int cuModuleGetFunction(Function **out, Function *module, const char *name) {
  snprintf(module->name, sizeof module->name, "%s", name);
  return *out = module, memmem(module->image, module->size, name, strlen(name)) ? 0 : NOT_FOUND;
}

int cuFuncSetAttribute(Function *function, int which, int value) {
  if (which != 8) return 0;
  return function->shared_limit = value, value > gpus[function->device].enforced ? INVALID_VALUE : 0;
}

int cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned rank, uint64_t address, const uint64_t *sizes,
                           const uint64_t *strides, const unsigned *box, const unsigned *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  uint64_t told[16] = {address, 0, type, rank, sizes[0], sizes[1], strides[0], box[0], box[1]};
  return memcpy(map, told, sizeof told), 0;
}

int cuLaunchKernelEx(const Config *config, Function *function, unsigned char **parameters, void **extra) {
  if (stack[depth] != function->device + 1) return INVALID_HANDLE;
  if ((int)config->shared > function->shared_limit || config->block[0] > 1024) return INVALID_VALUE;
  flockfile(log_file);
  fprintf(log_file, "{\"call\": \"launch\", \"name\": \"%s\", \"image\": \"%p\", \"device\": %d, \"grid\": [%u, %u, %u], "
          "\"threads\": %u, \"shared\": %u, \"stream\": %lu, \"attributes\": [", function->name, (void *)function,
          function->device, config->grid[0], config->grid[1], config->grid[2], config->block[0], config->shared,
          (uintptr_t)config->stream);
  for (unsigned i = 0; i < config->attribute_count; i++)
    fprintf(log_file, "%s[%u, %u]", i ? ", " : "", config->attributes[i].id, config->attributes[i].value[0]);
  fputs("], \"parameters\": [", log_file);
  for (int i = 0; i < function->count; i++) {
    fputs(i ? ", \"" : "\"", log_file);
    for (int byte = 0; byte < function->sizes[i]; byte++) fprintf(log_file, "%02x", parameters[i][byte]);
    fputc('"', log_file);
  }
  fputs("]}\n", log_file);
  funlockfile(log_file);
  return 0;
}
