#include <curand_kernel.h>

__device__ int compiled_for();

extern "C" __global__ void uniform(float* out) {
  curandStatePhilox4_32_10_t state;
  curand_init(compiled_for(), blockIdx.x, 0, &state);
  out[blockIdx.x] = curand_uniform(&state);
}

// Each keeps COUNT values alive at once, and so needs about that many registers.
template <int COUNT>
__global__ void hungry(volatile float* values) {
  float held[COUNT];
#pragma unroll
  for (int index = 0; index < COUNT; ++index) held[index] = values[index];
#pragma unroll
  for (int index = 0; index < COUNT; ++index) values[index] = held[COUNT - 1 - index];
}

extern "C" int draw(float* out, int count) {
  uniform<<<count, 1>>>(out);
  return cudaDeviceSynchronize();
}

extern "C" int launch_hungry(int count, int threads, float* values) {
  auto kernel = count == 70 ? hungry<70> : count == 100 ? hungry<100> : count == 150 ? hungry<150> : hungry<200>;
  kernel<<<1, threads>>>(values);
  return cudaGetLastError();
}
