// `wmma`. The manual does not say which lane holds which element, so they are dealt out as those of `mma` are.
#pragma once
#include "matrices.h"

namespace strata {

// A line is a row of A or of the sums, or a column of B. A lane holds RUN neighbours of one line at a time.
template <int LINES, int LENGTH, int RUN> struct Dealt {
  static constexpr int EACH = LINES * LENGTH / LANES;  // a longer fragment holds its elements several times

  template <int COUNT, class Visit> static void each_element(Visit visit) {
    for (int i = 0; i < COUNT; i++) {
      int tile = i % EACH / RUN;
      EACH_LANE visit(i, lane, lane / 4 + tile % (LINES / 8) * 8, (lane % 4 + tile / (LINES / 8) * 4) * RUN + i % RUN);
    }
  }

  // Between registers and memory. With `IS_ALONG`, a line's elements are next to each other there.
  template <Space S, class Element, bool IS_ALONG, bool IS_STORE, class Raw, int COUNT>
  static void move(Warp &warp, const Op &op, Fragment<Raw, COUNT> &fragment, int base, u32 stride) {
    constexpr u32 size = sizeof(Element);
    warp.synchronize();
    each_element<COUNT>([&](int i, u32 lane, u64 line, u64 place) {
      Address at = address_in<S>(warp, op, base, 0, lane);
      at.offset += size * (IS_ALONG ? line * stride + place : place * stride + line);
      Element element = IS_STORE ? fragment.of[i][lane] : 0;
      if (IS_STORE) write_bytes(warp, op, lane, at, size, size, &element, warp.stamp(op, lane));
      else __builtin_memcpy(&element, read_bytes(warp, op, lane, at, size, size), size);
      fragment.of[i][lane] = element;
    });
    warp.synchronize();
  }
};

template <int M, int N, int K, int RUN, class Sum, int OF_A, int OF_B, int OF_SUMS>
void multiply_dealt(const Fragment<Sum, OF_A> &a, const Fragment<Sum, OF_B> &b, Fragment<Sum, OF_SUMS> &sums) {
  Sum left[M][K], right[N][K];
  auto into = [](auto &matrix, const auto &fragment) {
    return [&](int i, u32 lane, int line, int k) { matrix[line][k] = fragment.of[i][lane]; };
  };
  Dealt<M, K, RUN>::template each_element<OF_A>(into(left, a));
  Dealt<N, K, RUN>::template each_element<OF_B>(into(right, b));
  Dealt<M, N, 2>::template each_element<OF_SUMS>([&](int i, u32 lane, int row, int column) {
    for (int k = 0; k < K; k++) sums.of[i][lane] += left[row][k] * right[column][k];
  });
}

}  // namespace strata
