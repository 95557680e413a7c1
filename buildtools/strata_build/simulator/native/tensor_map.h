// A tensor map is opaque to programs, so this layout is our own. The driver writes it, and instructions read it.
#pragma once
#include "numbers.h"

namespace strata {

constexpr u32 MOST_AXES = 5;

struct TensorMap {
  u64 address;
  u64 unused;  // Triton clears a bit here, to work round a fault of NVIDIA's driver
  u64 strides[MOST_AXES];  // in bytes, from the second axis on
  u32 sizes[MOST_AXES];
  u16 box[MOST_AXES];
  u8 steps[MOST_AXES];
  u8 type, rank, interleave, swizzle, fills_with_nan;
  u8 rest[32];
};
static_assert(sizeof(TensorMap) == 128);

}  // namespace strata
