// GGUF weight formats, as one lane reads them: a unit of columns, fetched raw and then decoded to bytes for dp4a.
#pragma once

#include <cuda_fp16.h>
#include <stdint.h>

#include <tuple>

#include "grids.cuh"

namespace gguf {

// 32 weights, each worth scale * byte - offset. With kHasHalves, the last 16 have their own scale.
struct Block {
  int bytes[8];
  float scale, second_scale, offset;
};

__device__ __forceinline__ float low_half(uint32_t word) { return __half2float(__ushort_as_half(word & 0xFFFF)); }

__device__ __forceinline__ uint32_t load_pair(const uint8_t* bytes) {
  return __ldg(reinterpret_cast<const uint16_t*>(bytes));
}

// The tensor's last chunk, of which only a part is ours to read.
static __device__ __noinline__ uint4 last_chunk(const uint8_t* chunk, const uint8_t* end) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i)
    if (chunk + 2 * i < end) words[i / 2] |= load_pair(chunk + 2 * i) << i % 2 * 16;
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// Bytes that are aligned to 2 only. Wide loads with a shift afterwards cost far less than many narrow ones.
template <int kBytes>
struct Unaligned {
  static constexpr int kChunks = (kBytes + 14 + 15) / 16, kWords = kBytes / 4;

  uint4 chunks[kChunks];
  unsigned start;

  __device__ __forceinline__ void fetch(const uint8_t* bytes, const uint8_t* end) {
    start = reinterpret_cast<uintptr_t>(bytes) & 15;
    const uint8_t* aligned = bytes - start;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const bool is_whole = i < kChunks - 1 || aligned + 16 * kChunks <= end;
      chunks[i] = is_whole ? __ldg(reinterpret_cast<const uint4*>(aligned) + i) : last_chunk(aligned + 16 * i, end);
    }
  }

  // The last kWords words. It returns a word that starts with the first two bytes.
  __device__ __forceinline__ uint32_t unpack(uint32_t (&out)[kWords]) const {
    uint32_t words[4 * kChunks];
    memcpy(words, chunks, sizeof words);
    // Selects, because an index known only at run time would move the array to local memory.
#pragma unroll
    for (int i = 0; i < kWords + 2; ++i) words[i] = start & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < kWords + 1; ++i) words[i] = start & 4 ? words[i + 1] : words[i];
    const unsigned bits = (start & 2) * 8;
#pragma unroll
    for (int i = 0; i < kWords; ++i) out[i] = __funnelshift_rc(words[i], words[i + 1], bits + kBytes % 4 * 8);
    return words[0] >> bits;
  }
};

// A unit has kUnitBlocks blocks. kUnits units share kSize bytes.
template <int kUnitBlocks, int kUnits, int kSize>
struct Layout {
  static constexpr int kBlocks = kUnitBlocks, kTableSize = 0;
  static constexpr bool kHasOffset = false, kHasHalves = false;
  static constexpr bool kIsLight = true;  // two rows of it leave registers for two thread blocks on an SM

  static __device__ __forceinline__ int64_t bytes_before(unsigned unit) { return unit / kUnits * int64_t{kSize}; }
  // Where a row's block comes among the units' blocks, and the reverse.
  static __device__ __forceinline__ int place(int block) { return block; }
  static __device__ __forceinline__ uint32_t table_entry(int) { return 0; }
};

// 34 bytes for 32 weights: an fp16 scale, then signed bytes.
struct Q8_0 : Layout<1, 1, 34> {
  Unaligned<34> raw;

  __device__ __forceinline__ void fetch(const uint8_t* row, int unit, const uint8_t* end) {
    raw.fetch(row + bytes_before(unit), end);
  }

  __device__ __forceinline__ void decode(int, const uint32_t*, Block (&blocks)[kBlocks]) const {
    uint32_t words[8];
    blocks[0].scale = low_half(raw.unpack(words));
    memcpy(blocks[0].bytes, words, sizeof words);
  }
};

// 18 bytes for 32 weights: an fp16 scale, then 16 bytes with the first weights in their low nibbles, each plus 8.
struct Q4_0 : Layout<1, 1, 18> {
  Unaligned<18> raw;

  __device__ __forceinline__ void fetch(const uint8_t* row, int unit, const uint8_t* end) {
    raw.fetch(row + bytes_before(unit), end);
  }

  // At the top of a byte and with its first bit flipped, a code is 16 times its signed value.
  __device__ __forceinline__ void decode(int, const uint32_t*, Block (&blocks)[kBlocks]) const {
    uint32_t words[4];
    blocks[0].scale = low_half(raw.unpack(words)) * (1.f / 16);
#pragma unroll
    for (int i = 0; i < 8; ++i) blocks[0].bytes[i] = (words[i % 4] << (i < 4 ? 4 : 0) & 0xF0F0F0F0) ^ 0x80808080;
  }
};

// For 256 weights: two fp16 factors, eight 6-bit scales and eight 6-bit offsets. Q5_K then has 32 bytes, whose bit b is
// the fifth bit of block b. Four runs of 32 bytes follow. A run holds one block in its low nibbles and the next in its
// high ones, and is a lane's unit.
template <bool kHasFifthBit>
struct NibbleRuns : Layout<2, 4, kHasFifthBit ? 176 : 144> {
  static constexpr bool kHasOffset = true, kIsLight = !kHasFifthBit;

  uint4 header, fifths[2], run[2];

  __device__ __forceinline__ void fetch(const uint8_t* row, int unit, const uint8_t*) {
    const uint4* chunks = reinterpret_cast<const uint4*>(row + NibbleRuns::bytes_before(unit));
    header = __ldg(chunks);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (kHasFifthBit) fifths[i] = __ldg(chunks + 1 + i);
      run[i] = __ldg(chunks + (kHasFifthBit ? 3 : 1) + (unit & 3) * 2 + i);
    }
  }

  __device__ __forceinline__ void decode(int unit, const uint32_t*, Block (&blocks)[2]) const {
    // Blocks 0 to 3 have whole 6-bit fields. Blocks 4 to 7 take a nibble from the last word, and the others' top bits.
    const unsigned shift = (unit & 1) * 16;
    const uint32_t first = header.y >> shift, second = header.z >> shift, last = header.w >> shift;
    const uint32_t scales = unit & 2 ? (last & 0x0F0F) | (first >> 2 & 0x3030) : first & 0x3F3F;
    const uint32_t offsets = unit & 2 ? (last >> 4 & 0x0F0F) | (second >> 2 & 0x3030) : second & 0x3F3F;
    uint32_t words[8], tops[8] = {};
    memcpy(words, run, sizeof words);
    if (kHasFifthBit) memcpy(tops, fifths, sizeof tops);
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      blocks[b].scale = low_half(header.x) * (scales >> 8 * b & 0xFF);
      blocks[b].offset = low_half(header.x >> 16) * (offsets >> 8 * b & 0xFF);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t fifth = __funnelshift_r(tops[i], tops[i], (unit & 3) * 2 + b - 4) & 0x10101010;
        blocks[b].bytes[i] = (words[i] >> 4 * b & 0x0F0F0F0F) | (kHasFifthBit ? fifth : 0);
      }
    }
  }
};
using Q4_K = NibbleRuns<false>;
using Q5_K = NibbleRuns<true>;

// 210 bytes for 256 weights, each plus 32: four runs of nibbles, two runs of top bits, a signed scale for each 16
// weights, and an fp16 factor. A run of nibbles is a unit, and holds two blocks that are two apart.
struct Q6_K : Layout<2, 4, 210> {
  static constexpr bool kHasHalves = true, kIsLight = false;

  Unaligned<32> nibbles, tops;
  uint32_t scales[2], factor;

  static __device__ __forceinline__ int place(int block) { return (block & ~3) | (block & 1) << 1 | (block >> 1 & 1); }

  __device__ __forceinline__ void fetch(const uint8_t* row, int unit, const uint8_t* end) {
    const uint8_t* bytes = row + bytes_before(unit);
    nibbles.fetch(bytes + (unit & 3) * 32, end);
    tops.fetch(bytes + 128 + (unit & 2) * 16, end);
#pragma unroll
    for (int b = 0; b < 2; ++b) scales[b] = load_pair(bytes + 192 + 2 * place((unit & 3) * 2 + b));
    factor = load_pair(bytes + 208);
  }

  // At the top of a byte and with its first bit flipped, a code is 4 times its signed value.
  __device__ __forceinline__ void decode(int unit, const uint32_t*, Block (&blocks)[kBlocks]) const {
    uint32_t low[8], high[8];
    nibbles.unpack(low);
    tops.unpack(high);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      blocks[b].scale = low_half(factor) * 0.25f * static_cast<int8_t>(scales[b]);
      blocks[b].second_scale = low_half(factor) * 0.25f * static_cast<int8_t>(scales[b] >> 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t top = (high[i] << (6 - 4 * b - (unit & 1) * 2) & 0xC0C0C0C0) ^ 0x80808080;
        blocks[b].bytes[i] = ((b ? low[i] >> 2 : low[i] << 2) & 0x3C3C3C3C) | top;
      }
    }
  }
};

__device__ __forceinline__ uint32_t digits_as_bytes(uint32_t octal) {
  return (octal & 07) | (octal & 070) << 5 | (octal & 0700) << 10 | (octal & 07000) << 15;
}

// Byte i is all ones if bit i of this nibble of the word is set. The product moves each bit to the top of its byte.
__device__ __forceinline__ uint32_t sign_mask(uint32_t word, int nibble) {
  const int shift = nibble % 2 * 4;
  uint32_t mask = (word >> nibble / 2 * 8 & 15 << shift) * (0x10204080u >> shift);
  asm("prmt.b32 %0, %0, 0, 0xBA98;" : "+r"(mask));  // __byte_perm cannot spread a sign
  return mask;
}

// 110 bytes for 256 weights: an fp16 factor, a code book index for each 4 weights, those indices' ninth bits, a sign
// for each weight, and a 4-bit scale for each block.
struct IQ3_S : Layout<2, 4, 110> {
  static constexpr int kTableSize = 512;
  static constexpr bool kIsLight = false;

  Unaligned<16> indices;
  uint32_t factor, ninths, signs[4], scales;

  static __device__ __forceinline__ uint32_t table_entry(int i) { return digits_as_bytes(kIQ3_S[i]) * 2 + 0x01010101; }

  __device__ __forceinline__ void fetch(const uint8_t* row, int unit, const uint8_t* end) {
    const uint8_t* bytes = row + bytes_before(unit);
    factor = load_pair(bytes);
    indices.fetch(bytes + 2 + (unit & 3) * 16, end);
    ninths = load_pair(bytes + 66 + (unit & 3) * 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) signs[i] = load_pair(bytes + 74 + (unit & 3) * 8 + 2 * i);
    scales = __ldg(bytes + 106 + (unit & 3));
  }

  __device__ __forceinline__ void decode(int, const uint32_t* table, Block (&blocks)[kBlocks]) const {
    uint32_t words[4];
    indices.unpack(words);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) blocks[b].scale = low_half(factor) * (1 + 2 * (scales >> 4 * b & 15));
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const uint32_t tops = (ninths >> 4 * word & 15) * 0x00204081 & 0x01010101;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t index = __byte_perm(words[word], tops, 0x40 + 0x11 * i) & 0x1FF;
        // An odd byte is negated by flipping all its other bits.
        blocks[word / 2].bytes[word % 2 * 4 + i] = table[index] ^ (sign_mask(signs[word], i) & 0xFEFEFEFE);
      }
    }
  }
};

// 98 bytes for 256 weights: an fp16 factor, a code book index for each 4 weights, and a word for each block. That has
// seven signs for each 8 weights, whose eighth makes their number even, and a 4-bit scale.
struct IQ3_XXS : Layout<2, 4, 98> {
  static constexpr int kTableSize = 256;
  static constexpr bool kIsLight = false;

  Unaligned<16> indices;
  uint32_t factor, halves[4];

  // 4, 12 and so on to 52, and then 62.
  static __device__ __forceinline__ uint32_t table_entry(int i) {
    const uint32_t digits = digits_as_bytes(kIQ3_XXS[i]);
    return digits * 8 + 0x04040404 + ((digits + 0x01010101) >> 2 & 0x02020202);
  }

  __device__ __forceinline__ void fetch(const uint8_t* row, int unit, const uint8_t* end) {
    const uint8_t* bytes = row + bytes_before(unit);
    factor = load_pair(bytes);
    indices.fetch(bytes + 2 + (unit & 3) * 16, end);
#pragma unroll
    for (int i = 0; i < 4; ++i) halves[i] = load_pair(bytes + 66 + (unit & 3) * 8 + 2 * i);
  }

  __device__ __forceinline__ void decode(int, const uint32_t* table, Block (&blocks)[kBlocks]) const {
    uint32_t words[4];
    indices.unpack(words);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const uint32_t word = halves[2 * b] | halves[2 * b + 1] << 16;
      blocks[b].scale = low_half(factor) * 0.25f * (1 + 2 * (word >> 28));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t seven = word >> i / 2 * 7 & 127, signs = seven | __popc(seven) << 7;
        const uint32_t mask = sign_mask(signs, i % 2), index = __byte_perm(words[2 * b + i / 4], 0, 0x4440 + i % 4);
        blocks[b].bytes[i] = (table[index] ^ mask) + (mask & 0x01010101);  // no byte is zero, so nothing carries
      }
    }
  }
};

// In the order of FORMATS in formats.py.
template <int kIndex>
using Format = std::tuple_element_t<kIndex, std::tuple<Q8_0, Q4_K, Q4_0, Q5_K, Q6_K, IQ3_S, IQ3_XXS>>;

// A format's code book, in shared memory. It may be read after the next barrier.
template <class Format>
__device__ __forceinline__ const uint32_t* stage_table() {
  if constexpr (Format::kTableSize > 0) {
    __shared__ uint32_t table[Format::kTableSize];
    for (int i = threadIdx.x; i < Format::kTableSize; i += blockDim.x) table[i] = Format::table_entry(i);
    return table;
  } else {
    return nullptr;
  }
}

}  // namespace gguf
