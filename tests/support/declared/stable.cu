#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

__global__ void negate_kernel(float* x) { x[threadIdx.x] = -x[threadIdx.x]; }

void negate(torch::stable::Tensor x) { negate_kernel<<<1, x.numel()>>>(static_cast<float*>(x.data_ptr())); }

STABLE_TORCH_LIBRARY(stable_ops, library) { library.def("negate(Tensor(a!) x) -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(stable_ops, CUDA, library) { library.impl("negate", TORCH_BOX(&negate)); }
