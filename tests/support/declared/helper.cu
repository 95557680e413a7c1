__device__ int compiled_for() {
#ifdef __CUDA_ARCH__
  return __CUDA_ARCH__;
#endif
}
