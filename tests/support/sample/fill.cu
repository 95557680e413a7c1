namespace {
__global__ void fill(int* out) {
#ifdef __CUDA_ARCH__
  out[threadIdx.x] = VALUE * 1000 + __CUDA_ARCH__;
#endif
}
}  // namespace

extern "C" int launch_fill(int* out, cudaStream_t stream) {
  fill<<<1, 32, 0, stream>>>(out);
  return cudaGetLastError();
}

extern "C" int value() { return VALUE; }
