#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAException.h>
#include <torch/extension.h>

__global__ void softsign_kernel(const float* x, float* out, int64_t count) {
  int64_t index = int64_t(blockIdx.x) * BLOCK + threadIdx.x;
  if (index < count) out[index] = x[index] / (1 + fabsf(x[index]));
}

torch::Tensor softsign(const torch::Tensor& x) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "softsign takes a contiguous CUDA tensor");
  auto out = torch::empty_like(x);
  auto stream = at::cuda::getCurrentCUDAStream();
  softsign_kernel<<<x.numel() / BLOCK + 1, BLOCK, 0, stream>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("softsign", &softsign); }
