// out = dequantize(weight), in fp32 exactly as ggml defines it, and then rounded once.
//
// Each thread decodes one unit into shared memory. Then neighbouring threads store neighbouring weights.
#include <cuda_bf16.h>

#include "../_quant_matvec/formats.cuh"

namespace dequantize {

constexpr int kThreads = 128;  // wrapper.py sizes each launch by this
enum Kind { kFp16, kBf16, kFp32 };

template <class Narrow>
__device__ __forceinline__ void store_narrow(uint8_t* out, int64_t piece, const float (&values)[8]) {
  alignas(16) Narrow narrow[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) narrow[i] = Narrow(values[i]);
  reinterpret_cast<uint4*>(out)[piece] = *reinterpret_cast<uint4*>(narrow);
}

template <class Format>
__global__ void __launch_bounds__(kThreads) kernel(const uint8_t* weight, uint8_t* out, int64_t weight_stride,
                                                   int64_t weight_bytes, int64_t units, int row_units, int kind) {
  __shared__ gguf::Block staged[kThreads * Format::kBlocks];
  const uint32_t* table = gguf::stage_table<Format>();
  const int64_t first = int64_t{blockIdx.x} * kThreads, own = min(first + threadIdx.x, units - 1);
  const int unit = own % row_units;
  Format raw;
  raw.fetch(weight + own / row_units * weight_stride, unit, weight + weight_bytes);
  __syncthreads();

  gguf::Block blocks[Format::kBlocks] = {};
  raw.decode(unit, table, blocks);
#pragma unroll
  for (int b = 0; b < Format::kBlocks; ++b) staged[Format::place(threadIdx.x * Format::kBlocks + b)] = blocks[b];
  __syncthreads();

  const int pieces = min(int64_t{kThreads}, units - first) * Format::kBlocks * 4;
  for (int item = threadIdx.x; item < pieces; item += kThreads) {
    const gguf::Block& block = staged[item / 4];
    const float scale = Format::kHasHalves && item & 2 ? block.second_scale : block.scale;
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = scale * static_cast<int8_t>(block.bytes[item % 4 * 2 + i / 4] >> i % 4 * 8);
      if (Format::kHasOffset) values[i] -= block.offset;
    }
    const int64_t piece = first * Format::kBlocks * 4 + item;
    if (kind == kFp16) {
      store_narrow<__half>(out, piece, values);
    } else if (kind == kBf16) {
      store_narrow<__nv_bfloat16>(out, piece, values);
    } else {
      reinterpret_cast<float4*>(out)[2 * piece] = make_float4(values[0], values[1], values[2], values[3]);
      reinterpret_cast<float4*>(out)[2 * piece + 1] = make_float4(values[4], values[5], values[6], values[7]);
    }
  }
}

}  // namespace dequantize
