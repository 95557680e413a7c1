"""A program that compiles a TVM-FFI module from a string as it starts. It knows nothing of strata-kernels."""

import torch
import tvm_ffi.cpp

SOURCE = r"""
__global__ void sum_rows(const int* values, int* sums, int64_t columns) {
  int sum = 0;
  for (int64_t column = threadIdx.x; column < columns; column += 32) sum += values[blockIdx.x * columns + column];
#if __CUDA_ARCH__ >= 800
  sum = __reduce_add_sync(~0u, sum);
#else
  for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
#endif
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

void row_sums(tvm::ffi::TensorView values, tvm::ffi::TensorView sums) {
  if (values.ndim() != 2) TVM_FFI_THROW(ValueError) << "values must be a matrix";
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, values.device().device_id));
  sum_rows<<<values.size(0), 32, 0, stream>>>(
      static_cast<const int*>(values.data_ptr()), static_cast<int*>(sums.data_ptr()), values.size(1));
}
"""

module = tvm_ffi.cpp.load_inline("row_sums", cuda_sources=SOURCE, functions=["row_sums"])
values = torch.randint(-1000, 1000, (37, 1001), dtype=torch.int32, device="cuda")
sums = torch.full((37,), -1, dtype=torch.int32, device="cuda")
module.row_sums(values, sums)
print("Equal to torch's sums:", bool((sums == values.sum(1)).all()))
