// What older archs lack, under one name on all of them. strata-build puts this on every project's include path.
// Under HIP for AMD's GPUs it gives AMD's own forms, so that one source builds for both vendors.
#pragma once

#if defined(__HIP__) || defined(__HIP_PLATFORM_AMD__)
#include "compat_hip.h"
#else

#include <cuda_runtime.h>

#include <type_traits>

#if !defined(STRATA_ARCH) || !defined(STRATA_SHARED_LIMIT)
#error "strata/compat.cuh needs STRATA_ARCH (such as 750) and STRATA_SHARED_LIMIT (bytes), which strata-build defines."
#endif

namespace strata {

// The arch that this library is built for, as __CUDA_ARCH__ spells it. Unlike that macro, host code has it too.
constexpr int arch = STRATA_ARCH;

// The bytes of shared memory, static and dynamic together, that a block really gets on this arch.
// Size launches by this, not by the driver's figure: a P100 reports 65536 and refuses more than 49152.
constexpr int shared_limit = STRATA_SHARED_LIMIT;

// Above this, a kernel must opt in through cudaFuncAttributeMaxDynamicSharedMemorySize.
constexpr int default_shared_limit = 48 * 1024;

// sum + the dot product of the four signed bytes of a and b, wrapping as int32: __dp4a, also where that is missing.
__host__ __device__ __forceinline__ int dp4a(int a, int b, int sum) {
#if !defined(__CUDA_ARCH__)
  unsigned total = sum;
  for (int shift = 0; shift < 32; shift += 8)
    total += static_cast<signed char>(a >> shift) * static_cast<signed char>(b >> shift);
  return static_cast<int>(total);
#elif __CUDA_ARCH__ >= 610
  return __dp4a(a, b, sum);
#else
  // vmad selects and sign-extends a byte of each operand itself, so this is four instructions, not twelve.
  asm("vmad.s32.s32.s32 %0, %1.b0, %2.b0, %0;" : "+r"(sum) : "r"(a), "r"(b));
  asm("vmad.s32.s32.s32 %0, %1.b1, %2.b1, %0;" : "+r"(sum) : "r"(a), "r"(b));
  asm("vmad.s32.s32.s32 %0, %1.b2, %2.b2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  asm("vmad.s32.s32.s32 %0, %1.b3, %2.b3, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
#endif
}

// Backs off inside a spin loop for about this long. It orders no memory: read the flag as volatile or atomically.
// Before sm70 a warp's threads do not progress independently, so wait only on a flag that another warp sets.
__device__ __forceinline__ void spin_pause(unsigned nanoseconds) {
#if !defined(__CUDA_ARCH__)
  (void)nanoseconds;
#elif __CUDA_ARCH__ >= 700
  __nanosleep(nanoseconds);
#else
  // A cycle lasts about a nanosecond. Like __nanosleep, this stops after about a millisecond at most.
  const unsigned cycles = min(nanoseconds, 1000000u), start = static_cast<unsigned>(clock());
  while (static_cast<unsigned>(clock()) - start < cycles) {
  }
#endif
}

}  // namespace strata

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
struct __half;

// CUDA has this from sm70 on. It swaps the whole word around the value, and leaves the other half's bits as they are.
// As a template, it gives way to a project's own.
template <class Half, typename std::enable_if<std::is_same<Half, __half>::value, int>::type = 0>
__device__ __forceinline__ Half atomicAdd(Half* address, typename std::remove_cv<Half>::type value) {
  const unsigned offset = reinterpret_cast<size_t>(address) & 2, shift = offset * 8;
  unsigned* word = reinterpret_cast<unsigned*>(reinterpret_cast<char*>(address) - offset);
  unsigned seen = *reinterpret_cast<volatile unsigned*>(word), expected;
  unsigned short addend, old, sum;
  memcpy(&addend, &value, sizeof addend);
  do {
    expected = seen;
    old = expected >> shift;
    asm("add.f16 %0, %1, %2;" : "=h"(sum) : "h"(old), "h"(addend));
    seen = atomicCAS(word, expected, (expected & ~(0xFFFFu << shift)) | unsigned{sum} << shift);
  } while (seen != expected);
  memcpy(&value, &old, sizeof old);
  return value;
}
#endif

#endif
