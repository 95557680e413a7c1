#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

__device__ int compiled_for();

__global__ void write_arch(int* out) { *out = compiled_for(); }

void arch(at::Tensor out) {
  write_arch<<<1, 1, 0, c10::cuda::getCurrentCUDAStream()>>>(out.data_ptr<int>());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

TORCH_LIBRARY(engine, library) { library.def("arch(Tensor(a!) out) -> ()", &arch); }
