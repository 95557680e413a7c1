// out = x @ dequantize(weight).T + bias, for GGUF weights and a window of 1 to 8 tokens.
//
// A thread block owns a run of weight rows. It rounds the window to int8 in shared memory, with an fp32 scale for each
// 32 columns, and its warps stream their rows past it with dp4a. A window that the arch's shared memory cannot hold is
// staged in slices of columns. There is one launch, and no scratch in global memory.
#include <cuda_bf16.h>

#include <strata/compat.cuh>

#include "formats.cuh"

// A stride is the distance between rows, a step that between columns.
struct Problem {
  const uint16_t* x;
  const uint8_t* weight;
  const uint16_t* bias;
  uint16_t* out;
  int64_t x_stride, x_step, weight_stride, weight_bytes, bias_step, out_stride, rows;
  int32_t tokens, columns;
  bool is_bf16;
};

namespace quant_matvec {

// wrapper.py sizes each launch by these.
constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kMaxRowsPerBlock = 128;

// A warp's rows share each read of the window. For one token, it pays more to have room for two blocks on an SM.
template <class Format, int kTokens>
constexpr int kRowsOf = kTokens == 1 && !Format::kIsLight ? 1 : 2;

__device__ __forceinline__ float widen(uint32_t bits, bool is_bf16) {
  return is_bf16 ? __uint_as_float(bits << 16) : gguf::low_half(bits);
}

__device__ __forceinline__ uint16_t narrow(float value, bool is_bf16) {
  return is_bf16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value)) : __half_as_ushort(__float2half_rn(value));
}

__device__ __forceinline__ void load_eight(const Problem& p, int token, int column, float (&values)[8]) {
  const uint16_t* source = p.x + token * p.x_stride + column * p.x_step;
  if (p.x_step == 1 && reinterpret_cast<uintptr_t>(source) % 16 == 0) {
    const uint4 chunk = __ldg(reinterpret_cast<const uint4*>(source));
    const uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = widen(words[i / 2] >> i % 2 * 16, p.is_bf16);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = widen(source[i * p.x_step], p.is_bf16);
  }
}

// A staged slice. Bytes lie as [token][16-byte chunk of a unit][unit], so that a warp's reads share no bank.
template <class Format>
struct Window {
  static constexpr int kBlocks = Format::kBlocks;

  int4* bytes;
  float2* factors;  // [token][block]: the block's scale, and that times the sum of its bytes
  int units;

  __device__ __forceinline__ int4& chunk(int token, int unit, int index) const {
    return bytes[(token * 2 * kBlocks + index) * units + unit];
  }
  __device__ __forceinline__ float2& factor(int token, int block) const {
    return factors[token * kBlocks * units + block];
  }

  // Four neighbouring lanes round one block, eight columns each.
  __device__ __forceinline__ void stage(const Problem& p, int tokens, int first_column) const {
    const int pieces = units * kBlocks * 4, all_pieces = tokens * pieces;
    for (int item = threadIdx.x; (item & ~31) < all_pieces; item += kThreads) {
      const int live = min(item, all_pieces - 1), token = tokens == 1 ? 0 : live / pieces;
      const int piece = live - token * pieces;
      float values[8];
      load_eight(p, min(token, p.tokens - 1), first_column + Format::place(piece / 4) * 32 + piece % 4 * 8, values);

      // Compared as bits, a NaN is the largest, so it reaches the scale and the result.
      uint32_t peak_bits = 0;
#pragma unroll
      for (float value : values) peak_bits = max(peak_bits, __float_as_uint(value) & 0x7FFFFFFF);
      peak_bits = max(peak_bits, __shfl_xor_sync(~0u, peak_bits, 1));
      peak_bits = max(peak_bits, __shfl_xor_sync(~0u, peak_bits, 2));
      const float peak = __uint_as_float(peak_bits), inverse = peak > 1e-36f ? 127.f / peak : 0.f;

      uint32_t words[2] = {};
      int sum = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int rounded = __float2int_rn(values[i] * inverse);
        words[i / 4] |= (rounded & 0xFFu) << i % 4 * 8;
        sum += rounded;
      }
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);

      if (item >= all_pieces) continue;
      int4& target = chunk(token, piece / (4 * kBlocks), piece / 2 % (2 * kBlocks));
      reinterpret_cast<uint2*>(&target)[piece % 2] = make_uint2(words[0], words[1]);
      const float scale = peak * (1.f / 127.f);
      if (piece % 4 == 0) factor(token, piece / 4) = make_float2(scale, scale * sum);
    }
  }
};

// Adds this lane's units of a slice to the sums of a warp's rows.
template <class Format, int kRowsPerWarp, int kTokens>
__device__ __forceinline__ void multiply(const Window<Format>& window, const uint8_t* (&rows)[kRowsPerWarp],
                                         const uint8_t* end, const uint32_t* table,
                                         float (&sums)[kRowsPerWarp][kTokens]) {
#pragma unroll 1
  for (int unit = threadIdx.x % 32; unit < window.units; unit += 32) {
    Format raw[kRowsPerWarp];
    gguf::Block weights[kRowsPerWarp][Format::kBlocks];
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) raw[r].fetch(rows[r], unit, end);
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) raw[r].decode(unit, table, weights[r]);
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
#pragma unroll
      for (int b = 0; b < Format::kBlocks; ++b) {
        const int4 low = window.chunk(token, unit, 2 * b), high = window.chunk(token, unit, 2 * b + 1);
        const int bytes[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        const float2 factor = window.factor(token, unit * Format::kBlocks + b);
#pragma unroll
        for (int r = 0; r < kRowsPerWarp; ++r) {
          int dots[2] = {};
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            int& dot = dots[Format::kHasHalves && i >= 4];
            dot = strata::dp4a(weights[r][b].bytes[i], bytes[i], dot);
          }
          sums[r][token] = fmaf(weights[r][b].scale, factor.x * dots[0], sums[r][token]);
          if (Format::kHasHalves) sums[r][token] = fmaf(weights[r][b].second_scale, factor.x * dots[1], sums[r][token]);
          if (Format::kHasOffset) sums[r][token] = fmaf(-weights[r][b].offset, factor.y, sums[r][token]);
        }
      }
    }
  }
}

// Shared memory holds, for each token, a slice's bytes, a float2 for each 32 of them, and the sum of each row.
// With fewer tokens than kTokens, the last is repeated.
template <class Format, int kTokens>
__global__ void __launch_bounds__(kThreads, kTokens <= 1 + Format::kIsLight ? 2 : 1)
    kernel(const uint16_t* x, const uint8_t* weight, const uint16_t* bias, uint16_t* out, int64_t x_stride,
           int64_t x_step, int64_t weight_stride, int64_t weight_bytes, int64_t bias_step, int64_t out_stride,
           int64_t all_rows, int tokens, int columns, bool is_bf16, int slice, int rows_per_block) {
  const Problem p{x, weight, bias, out, x_stride, x_step, weight_stride, weight_bytes, bias_step, out_stride,
                  all_rows, tokens, columns, is_bf16};
  constexpr int kUnit = 32 * Format::kBlocks, kRowsPerWarp = kRowsOf<Format, kTokens>;
  extern __shared__ int4 shared[];
  const uint32_t* table = gguf::stage_table<Format>();
  Window<Format> window{shared, reinterpret_cast<float2*>(shared + kTokens * slice / 16)};
  float* totals = reinterpret_cast<float*>(window.factors + kTokens * slice / 32);

  const int64_t first_row = int64_t{blockIdx.x} * rows_per_block;
  const int row_count = min(int64_t{rows_per_block}, p.rows - first_row);
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * kRowsPerWarp;
  const uint8_t* end = p.weight + p.weight_bytes;

  for (int done = 0; done < p.columns; done += window.units * kUnit) {
    window.units = min(slice, p.columns - done) / kUnit;
    const uint8_t* weights = p.weight + first_row * p.weight_stride + Format::bytes_before(done / kUnit);
    window.stage(p, kTokens, done);
    __syncthreads();

    for (int row = warp_row; row < row_count; row += kWarps * kRowsPerWarp) {
      const uint8_t* rows[kRowsPerWarp];
#pragma unroll
      for (int r = 0; r < kRowsPerWarp; ++r) rows[r] = weights + min(row + r, row_count - 1) * p.weight_stride;
      float sums[kRowsPerWarp][kTokens] = {};
      multiply<Format>(window, rows, end, table, sums);
#pragma unroll
      for (int r = 0; r < kRowsPerWarp; ++r) {
#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          float sum = sums[r][token];
#pragma unroll
          for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
          float& total = totals[token * kMaxRowsPerBlock + row + r];
          if (lane == 0) total = done ? total + sum : sum;
        }
      }
    }
    __syncthreads();
  }

  for (int item = threadIdx.x; item < tokens * kMaxRowsPerBlock; item += kThreads) {
    const int token = item / kMaxRowsPerBlock, row = item % kMaxRowsPerBlock;
    if (row >= row_count) continue;
    const float bias = p.bias ? widen(p.bias[(first_row + row) * p.bias_step], p.is_bf16) : 0.f;
    p.out[token * p.out_stride + first_row + row] = narrow((p.columns ? totals[item] : 0.f) + bias, p.is_bf16);
  }
}

}  // namespace quant_matvec
