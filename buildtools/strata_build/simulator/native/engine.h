// What the engine keeps of a block beside what its instructions see.
#pragma once
#include <atomic>
#include <csetjmp>
#include <cstdlib>
#include <memory>
#include <vector>

#include "memory.h"

namespace strata {

constexpr int BARRIERS = 16;
constexpr int NO_BARRIER = -1;

struct Copy {
  u32 lane, group, address, size;
};

// A lane has its own place in the program. Those that are furthest back run together, so that paths join again.
struct Lanes {
  u32 place[LANES];
  u32 live;
  u32 stalled;  // at an instruction that needs more of the warp
  int barrier;  // that the whole warp waits at
};

struct RunningWarp : Warp, Lanes {
  u32 last_store[LANES];
  u32 barrier_op;
  u32 committed[LANES];
  std::vector<Copy> copies;
};

struct Barrier {
  u32 warps, threads;
  u32 voters, votes;
  Reduction reduction;
  Clock clock;
};

// Tells when a sequence of states has come round again, by Brent's method.
struct Repeats {
  u64 state = 0, steps = 0;
  bool sees(u64 next) {
    if (steps && next == state) return true;
    steps++;
    if ((steps & (steps - 1)) == 0) state = next;
    return false;
  }
};

struct RunningBlock : Block {
  explicit RunningBlock(const Launch &);
  void start(u64 number);
  u64 fingerprint() const;

  std::unique_ptr<u8, decltype(&free)> memory{nullptr, free};  // registers, then shared and local memory
  u64 memory_size;
  std::vector<Stamp> stamps;
  std::vector<RunningWarp> warps;
  Barrier barriers[BARRIERS];
  u32 work;  // loops taken in this slice

  Repeats repeats;
  u64 epoch;  // of global memory, when `repeats` began
  bool is_stuck;

  Fault fault;
  jmp_buf on_fault;
};

INLINE RunningWarp &running(Warp &warp) { return static_cast<RunningWarp &>(warp); }
INLINE RunningBlock &running(Block &block) { return static_cast<RunningBlock &>(block); }

enum class Slice { FINISHED, UNFINISHED, FAULTED };

// blocks.cpp
Slice run_slice(RunningBlock &, const std::atomic<bool> &is_stopped);
Fault hang_of(const RunningBlock &);

// barriers.cpp
void release_barriers(RunningBlock &);
[[noreturn]] void fail_unreached(RunningBlock &);

}  // namespace strata
