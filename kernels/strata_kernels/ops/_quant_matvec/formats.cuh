// GGUF weight formats, as one lane reads them: a unit of columns, fetched raw and then decoded to bytes for dp4a.
#pragma once

#include <cuda_fp16.h>
#include <stdint.h>

namespace gguf {

// 32 weights, each worth scale * byte - offset.
struct Block {
  int bytes[8];
  float scale, offset;
};

__device__ __forceinline__ float low_half(uint32_t word) { return __half2float(__ushort_as_half(word & 0xFFFF)); }

// 34 bytes for 32 weights: an fp16 scale, then signed bytes.
struct Q8_0 {
  static constexpr int kBlocks = 1;
  static constexpr bool kHasOffset = false;

  uint4 chunks[3];
  unsigned start;

  static __device__ __forceinline__ int64_t bytes_before(int unit) { return unit * int64_t{34}; }

  // Blocks are aligned to 2 bytes only. Each touches exactly three aligned chunks, and three wide loads with a
  // shift afterwards cost far less than seventeen narrow ones.
  __device__ __forceinline__ void fetch(const uint8_t* row, int unit, const uint8_t* end) {
    const uint8_t* block = row + bytes_before(unit);
    start = reinterpret_cast<uintptr_t>(block) & 15;
    const uint4* aligned = reinterpret_cast<const uint4*>(block - start);
    chunks[0] = __ldg(aligned);
    chunks[1] = __ldg(aligned + 1);
    chunks[2] = block - start + 48 <= end ? __ldg(aligned + 2) : last_chunk(block - start + 32, end);
  }

  __device__ __forceinline__ void decode(int, Block (&blocks)[kBlocks]) const {
    uint32_t words[12] = {chunks[0].x, chunks[0].y, chunks[0].z, chunks[0].w, chunks[1].x, chunks[1].y,
                          chunks[1].z, chunks[1].w, chunks[2].x, chunks[2].y, chunks[2].z, chunks[2].w};
    // Selects, because an index known only at run time would move the array to local memory.
#pragma unroll
    for (int i = 0; i < 10; ++i) words[i] = start & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 9; ++i) words[i] = start & 4 ? words[i + 1] : words[i];
    const unsigned bits = (start & 2) * 8;
    blocks[0].scale = low_half(words[0] >> bits);
#pragma unroll
    for (int i = 0; i < 8; ++i) blocks[0].bytes[i] = __funnelshift_rc(words[i], words[i + 1], bits + 16);
  }

  // The tensor's last chunk, of which only a part is ours to read.
  static __device__ __noinline__ uint4 last_chunk(const uint8_t* chunk, const uint8_t* end) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (chunk + 2 * i < end) words[i / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(chunk)[i]} << i % 2 * 16;
    return make_uint4(words[0], words[1], words[2], words[3]);
  }
};

// 144 bytes for 256 weights: two fp16 factors, eight 6-bit scales and eight 6-bit offsets, then four runs of 32 bytes.
// A run holds one block in its low nibbles and the next in its high ones, and is a lane's unit.
struct Q4_K {
  static constexpr int kBlocks = 2;
  static constexpr bool kHasOffset = true;

  uint4 header, run[2];

  static __device__ __forceinline__ int64_t bytes_before(int unit) { return (unit >> 2) * int64_t{144}; }

  __device__ __forceinline__ void fetch(const uint8_t* row, int unit, const uint8_t*) {
    const uint4* chunks = reinterpret_cast<const uint4*>(row + bytes_before(unit));
    header = __ldg(chunks);
    run[0] = __ldg(chunks + 1 + (unit & 3) * 2);
    run[1] = __ldg(chunks + 2 + (unit & 3) * 2);
  }

  __device__ __forceinline__ void decode(int unit, Block (&blocks)[kBlocks]) const {
    // Blocks 0 to 3 have whole 6-bit fields. Blocks 4 to 7 take a nibble from the last word, and the others' top bits.
    const unsigned shift = (unit & 1) * 16;
    const uint32_t first = header.y >> shift, second = header.z >> shift, last = header.w >> shift;
    const uint32_t scales = unit & 2 ? (last & 0x0F0F) | (first >> 2 & 0x3030) : first & 0x3F3F;
    const uint32_t offsets = unit & 2 ? (last >> 4 & 0x0F0F) | (second >> 2 & 0x3030) : second & 0x3F3F;
    const uint32_t words[8] = {run[0].x, run[0].y, run[0].z, run[0].w, run[1].x, run[1].y, run[1].z, run[1].w};
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      blocks[b].scale = low_half(header.x) * (scales >> 8 * b & 0xFF);
      blocks[b].offset = low_half(header.x >> 16) * (offsets >> 8 * b & 0xFF);
#pragma unroll
      for (int i = 0; i < 8; ++i) blocks[b].bytes[i] = words[i] >> 4 * b & 0x0F0F0F0F;
    }
  }
};

}  // namespace gguf
