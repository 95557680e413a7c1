// The tensor cores' products, and the loads and stores that suit their fragments. Layouts are the PTX manual's.
#pragma once
#include "memory.h"

namespace strata {

INLINE void require_whole_warp(Warp &warp, const Op &op, u32 mask) {
  if (mask != ALL_LANES)
    fail_undefined(warp, op, __builtin_ctz(mask), "needs all 32 threads of its warp, and some have ended");
}

// Each lane's elements, in the order in which the manual numbers them.
template <class Sum, int COUNT> struct Fragment {
  alignas(64) Sum of[COUNT][LANES];

  template <class Raw, int BITS, class Read> INLINE void unpack(const Warp &warp, const Op &op, int first, Read read) {
    constexpr int packed = 8 * sizeof(Raw) / BITS;
#pragma GCC unroll 32
    for (int i = 0; i < COUNT; i++) {
      Source<Raw> source(warp, op, first + i / packed);
      EACH_LANE of[i][lane] = read(source[lane] >> i % packed * BITS);
    }
  }

  template <class Raw, int BITS, class Write> INLINE void pack(const Warp &warp, const Op &op, Write write) const {
    constexpr int packed = 8 * sizeof(Raw) / BITS;
    for (int number = 0; number < COUNT / packed; number++) {
      Result<Raw> result;
      EACH_LANE {
        Raw raw = 0;
        for (int part = 0; part < packed; part++) raw |= Raw(write(of[number * packed + part][lane])) << part * BITS;
        result.set(lane, raw);
      }
      result.store(warp, op, number, ALL_LANES);
    }
  }
};

// Four lanes make a group, which holds a row of A and of the sums, and a column of B. A register holds PACKED
// neighbours along K. With 16 rows, every second register of A and the last two sums belong to the lower eight.
template <int M, int K, int PACKED, class Sum>
INLINE void multiply(const Fragment<Sum, M * K / 32> &a, const Fragment<Sum, K / 4> &b, Fragment<Sum, M / 4> &sums) {
  typedef Sum Row __attribute__((vector_size(8 * sizeof(Sum))));  // its even columns come first
  constexpr int HALVES = M / 8;
  Row of_b[K / 4][4];
  for (int i = 0; i < K / 4; i++)
#pragma GCC unroll 32
    EACH_LANE of_b[i][lane % 4][lane / 8 + lane / 4 % 2 * 4] = b.of[i][lane];
  for (int half = 0; half < HALVES; half++) {
    Row rows[8];
#pragma GCC unroll 8
    for (int group = 0; group < 8; group++) {
      const Sum *even = &sums.of[2 * half][4 * group], *odd = &sums.of[2 * half + 1][4 * group];
      rows[group] = Row{even[0], even[1], even[2], even[3], odd[0], odd[1], odd[2], odd[3]};
    }
    for (int k = 0; k < K; k++) {
      int chunk = k / (4 * PACKED), member = k / PACKED % 4, part = k % PACKED;
      const Sum *column = &a.of[(chunk * HALVES + half) * PACKED + part][member];
      Row factor = of_b[chunk * PACKED + part][member];
#pragma GCC unroll 8
      for (int group = 0; group < 8; group++) rows[group] += column[4 * group] * factor;
    }
#pragma GCC unroll 8
    for (int group = 0; group < 8; group++)
      for (int parity = 0; parity < 2; parity++)
        __builtin_memcpy(&sums.of[2 * half + parity][4 * group], reinterpret_cast<Sum *>(&rows[group]) + 4 * parity,
                         sizeof(Row) / 2);
  }
}

// Multiplies A's or B's elements by their scales. Those of a row or a column are bytes of one lane of its group.
template <int K, int PACKED, int HALVES, int SCALES, class Sum, int COUNT, class Read>
INLINE void apply_scales(Fragment<Sum, COUNT> &fragment, const Warp &warp, const Op &op, int first, Read read) {
  const u32 *scales = warp.value(op, first);
  u32 byte = warp.value(op, first + 1)[0], member = warp.value(op, first + 2)[0];
  for (int i = 0; i < COUNT; i++)
    EACH_LANE {
      int k = (i / PACKED / HALVES * 4 + lane % 4) * PACKED + i % PACKED;
      u32 holder = lane / 4 * 4 + (member * HALVES + i / PACKED % HALVES) % 4;
      fragment.of[i][lane] *= read(scales[holder] >> 8 * ((byte + k / (K / SCALES)) % 4));
    }
}

// Volta's instruction makes four products of 8 x 8 x 4. Lanes 4p to 4p + 3, and those 16 further on, make the pth.
template <bool A_BY_ROWS, bool B_BY_ROWS, bool C_IS_WIDE, bool D_IS_WIDE>
INLINE void multiply_in_quads(const Fragment<float, 4> &a, const Fragment<float, 4> &b, Fragment<float, 8> &sums) {
  float left[4][8][4], right[4][4][8], total[4][8][8];
  auto sum_of = [&](u32 lane, int i, bool is_wide) -> float & {
    u32 row = (is_wide ? (lane & 1) + (i & 2) : lane % 4) + lane / 16 * 4;
    return total[lane / 4 % 4][row][is_wide ? (i & 4) + (lane & 2) + (i & 1) : i];
  };
#pragma GCC unroll 32
  EACH_LANE {
    u32 product = lane / 4 % 4, member = lane % 4, high = lane / 16 * 4;
    for (int i = 0; i < 4; i++) {
      (A_BY_ROWS ? left[product][member + high][i] : left[product][i + high][member]) = a.of[i][lane];
      (B_BY_ROWS ? right[product][member][i + high] : right[product][i][member + high]) = b.of[i][lane];
    }
    for (int i = 0; i < 8; i++) sum_of(lane, i, C_IS_WIDE) = sums.of[i][lane];
  }
  for (int product = 0; product < 4; product++)
    for (int row = 0; row < 8; row++)
      for (int k = 0; k < 4; k++)
        for (int column = 0; column < 8; column++)
          total[product][row][column] += left[product][row][k] * right[product][k][column];
#pragma GCC unroll 32
  EACH_LANE for (int i = 0; i < 8; i++) sums.of[i][lane] = sum_of(lane, i, D_IS_WIDE);
}

// A matrix of 8 x 8 halves, as a register holds it: each lane has two neighbours of a row.
INLINE void transpose(u32 *lanes) {
  using Matrix = u16 __attribute__((vector_size(16)))[8];
  Matrix given, turned;
  __builtin_memcpy(given, lanes, sizeof given);
  for (int row = 0; row < 8; row++)
    for (int column = 0; column < 8; column++) turned[row][column] = given[column][row];
  __builtin_memcpy(lanes, turned, sizeof turned);
}

// Lanes 8m to 8m + 7 give the addresses of the mth matrix's rows.
template <Space S, int COUNT, bool TURNS> INLINE void load_matrices(Warp &warp, const Op &op, u32 mask) {
  require_whole_warp(warp, op, mask);
  warp.synchronize();
  Result<u32> results[COUNT];
  for (u32 lane = 0; lane < 8 * COUNT; lane++) {
    const u8 *row = read_bytes(warp, op, lane, address_in<S>(warp, op, COUNT, 0, lane), 16, 16);
    __builtin_memcpy(&results[lane / 8].lanes[0][lane % 8 * 4], row, 16);
  }
  warp.synchronize();
  for (int i = 0; i < COUNT; i++) {
    if (TURNS) transpose(results[i].lanes[0]);
    results[i].store(warp, op, i, ALL_LANES);
  }
}

template <Space S, int COUNT, bool TURNS> INLINE void store_matrices(Warp &warp, const Op &op, u32 mask) {
  require_whole_warp(warp, op, mask);
  warp.synchronize();
  for (int i = 0; i < COUNT; i++) {
    u32 matrix[LANES];
    __builtin_memcpy(matrix, warp.value(op, 1 + i), sizeof matrix);
    if (TURNS) transpose(matrix);
    for (u32 lane = 8 * i; lane < 8 * i + 8; lane++)
      write_bytes(warp, op, lane, address_in<S>(warp, op, 0, 0, lane), 16, 16, &matrix[lane % 8 * 4],
                  warp.stamp(op, lane));
  }
  warp.synchronize();
}

}  // namespace strata
