// strata/compat.cuh for AMD's GPUs. Include that one.
#pragma once

#include <hip/hip_runtime.h>

namespace strata {

// It is no NVIDIA arch.
constexpr int arch = 0;

// Every AMD GPU gives a block this much of its local data share, with no opt-in.
#if defined(STRATA_SHARED_LIMIT)
constexpr int shared_limit = STRATA_SHARED_LIMIT;
#else
constexpr int shared_limit = 64 * 1024;
#endif
constexpr int default_shared_limit = shared_limit;

__host__ __device__ __forceinline__ int dp4a(int a, int b, int sum) {
#if defined(__HIP_DEVICE_COMPILE__) && __has_builtin(__builtin_amdgcn_sudot4)
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif defined(__HIP_DEVICE_COMPILE__) && __has_builtin(__builtin_amdgcn_sdot4)
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
  unsigned total = sum;
  for (int shift = 0; shift < 32; shift += 8)
    total += static_cast<signed char>(a >> shift) * static_cast<signed char>(b >> shift);
  return static_cast<int>(total);
#endif
}

// A wave's threads move together, so wait only on a flag that another wave sets.
__device__ __forceinline__ void spin_pause(unsigned nanoseconds) {
#if defined(__HIP_DEVICE_COMPILE__)
  // One sleep lasts about 64 cycles, and its length must be a constant. Like __nanosleep, this stops at a millisecond.
  for (unsigned slept = 0; slept < nanoseconds && slept < 1000000; slept += 64) __builtin_amdgcn_s_sleep(1);
#else
  (void)nanoseconds;
#endif
}

}  // namespace strata
