#include "value.cuh"

// An anonymous namespace and __FILE__ are the usual ways for a folder's name to reach a binary.
namespace {
__global__ void fill(int* out) { out[threadIdx.x] = VALUE; }
}  // namespace

extern "C" const char* source_name() { return __FILE__; }

extern "C" int launch_fill(int* out, cudaStream_t stream) {
  fill<<<1, 32, 0, stream>>>(out);
  return cudaGetLastError();
}
