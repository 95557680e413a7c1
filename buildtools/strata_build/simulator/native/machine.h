// The state that an instruction works on. One call of an instruction's function runs it for all of a warp's lanes.
#pragma once
#include "numbers.h"

namespace strata {

constexpr int LANES = 32;
constexpr int MOST_WARPS = 32;
constexpr u32 ALL_LANES = ~0u;

#define EACH_LANE for (u32 lane = 0; lane < LANES; lane++)
#define EACH_LANE_OF(mask) \
  for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)

struct Warp;
struct Op;
using Function = void (*)(Warp &, const Op &, u32 mask);

// As `Flow` in instructions/model.py.
enum Flow : u8 { PLAIN, STORE, BRANCH, EXIT, MEMBERS, WHOLE_WARP, MEMBERS_ANYWHERE, WHOLE_WARP_ANYWHERE };

// As `_OP` in programs.py.
struct Op {
  Function function;
  const u32 *values;  // each one's byte offset among the registers, or among the constants if it is odd
  s64 offsets[3];     // of its addresses
  s32 guard;          // -1 if it has none
  u32 inversion;      // all ones under `@!`
  u32 target;
  u8 flow, value_count;
  u8 is_counted;  // it is in the PTX, and not one that the translation added
};

struct Region {
  u64 start, size;
};

// As `_Launch` in engine.py.
struct Launch {
  const Op *ops;
  const u8 *constants;
  const u8 *parameters;
  const Region *regions;  // the global memory that exists, in order
  u32 op_count, region_count;
  u32 grid[3], block[3];
  u32 register_bytes, parameter_bytes, local_bytes, shared_bytes, dynamic_shared_bytes;
  u32 sm_count, most_resident, workers;
  u32 moves_together;  // a warp's threads do, as on Pascal
  u32 checks;          // shared memory is watched for races
};

// As `FaultKind` in faults.py.
enum FaultKind : u32 {
  NO_FAULT, OUTSIDE_GLOBAL, OUTSIDE_SHARED, OUTSIDE_LOCAL, OUTSIDE_PARAMETERS, MISALIGNED, NEVER_WRITTEN, RACE,
  COPY_IN_FLIGHT, NOT_REACHED, SKIPPED_BARRIER, OTHER_BARRIER, HANG, HANG_IN_STEP, TRAP, ASSERTION, UNDEFINED
};

// As `NativeFault` in engine.py.
struct Fault {
  u64 address;
  u32 kind, size, is_write;
  u32 other_thread, other_op;
  u32 thread, op, block[3];
  char text[512];
};

// When a byte of shared memory was last touched, by which op and which thread. Later ones are larger.
using Stamp = u64;
constexpr int THREAD_BITS = 10;
constexpr int OP_BITS = 20;
constexpr Stamp TICK = 1ull << (THREAD_BITS + OP_BITS);
constexpr Stamp IN_FLIGHT = -TICK;

// For each warp, the time before which its accesses are known to have happened.
struct Clock {
  Stamp of[MOST_WARPS];
  void join(const Clock &other) {
    for (int warp = 0; warp < MOST_WARPS; warp++) of[warp] = most(of[warp], other.of[warp]);
  }
};

struct Block {
  const Launch *launch;
  u32 index[3];
  u64 number;
  u8 *shared, *local;
  Stamp *written, *read;  // null without checks
  Stamp now, born, settled;
  Clock published;  // by fences and releases
  bool wrote_global, polled_global;
  u64 instructions;
};

struct Warp {
  u8 *bases[2];  // of its registers and of the constants
  Block *block;
  u32 index;
  bool polled;  // it read memory that another thread may be about to change
  Region recent;
  Clock seen;
  u32 carry[LANES];

  u32 *value(const Op &op, int number) const { return at(op.values[number]); }
  u32 *at(u32 offset) const {
    return static_cast<u32 *>(__builtin_assume_aligned(bases[offset & 1] + (offset & ~1u), 64));
  }
  u32 thread(u32 lane) const { return index * LANES + lane; }
  u32 number_of(const Op &op) const { return &op - block->launch->ops; }
  Stamp stamp(const Op &op, u32 lane) const { return block->now | number_of(op) << THREAD_BITS | thread(lane); }
  void synchronize() { seen.of[index] = block->now += TICK; }
  void release() { synchronize(), block->published.join(seen); }
  void acquire() { seen.join(block->published); }
};

// A register holds 32 bits for each lane, and a wide one has its high halves after those.
template <class Raw> struct Source {
  const u32 *lanes;
  INLINE Source(const Warp &warp, const Op &op, int number) : lanes(warp.value(op, number)) {}
  INLINE Raw operator[](u32 lane) const {
    if constexpr (sizeof(Raw) == 8) return lanes[lane] | u64(lanes[LANES + lane]) << 32;
    return lanes[lane];
  }
};

template <class Raw> struct Result {
  static constexpr int HALVES = sizeof(Raw) / 4;
  alignas(64) u32 lanes[HALVES][LANES];
  INLINE void set(u32 lane, Raw value) {
    for (int half = 0; half < HALVES; half++) lanes[half][lane] = value >> 32 * half;
  }
  INLINE void store(const Warp &warp, const Op &op, int number, u32 mask) const {
    u32 *target = warp.value(op, number);
    if (mask == ALL_LANES) return void(__builtin_memcpy(target, lanes, sizeof lanes));
    for (int half = 0; half < HALVES; half++, target += LANES)
      EACH_LANE {
        u32 chosen = -(mask >> lane & 1);
        target[lane] = (lanes[half][lane] & chosen) | (target[lane] & ~chosen);
      }
  }
};

// The lanes for which a predicate holds. A true one is all ones.
INLINE u32 lanes_where(const u32 *predicate) {
  using Four = float __attribute__((vector_size(16)));
  u32 mask = 0;
  for (int i = 0; i < LANES / 4; i++)
    mask |= u32(__builtin_ia32_movmskps(reinterpret_cast<const Four *>(predicate)[i])) << 4 * i;
  return mask;
}

// The engine's own. Instructions are compiled apart from it, and find these as they are loaded.
#pragma GCC visibility push(default)
enum Reduction { NO_REDUCTION, COUNT, ALL, ANY };
struct Arrival {
  u32 barrier, threads;  // with 0 threads, the whole block takes part
  bool waits;
  Reduction reduction;
  u32 votes;
};

[[noreturn]] void fail(Warp &, const Op &, u32 lane, Fault);
[[noreturn]] void fail_undefined(Warp &, const Op &, u32 lane, const char *why);
void arrive(Warp &, const Op &, u32 mask, Arrival);
void find_region(Warp &, const Op &, u32 lane, u64 address, u32 size, bool is_write);
void check_read(Warp &, const Op &, u32 lane, u32 address, u32 size, bool is_strong);
void check_write(Warp &, const Op &, u32 lane, u32 address, u32 size, const u8 *bytes, Stamp);
void start_copy(Warp &, u32 lane, u32 address, u32 size);
void commit_copies(Warp &, u32 mask);
void land_copies(Warp &, u32 mask, s32 groups_left);  // with -1, the uncommitted ones too
u32 print(Warp &, const Op &, u32 lane, u64 format, u64 arguments);
[[noreturn]] void fail_assertion(Warp &, const Op &, u32 lane, u64 message, u64 file, u32 line);
#pragma GCC visibility pop

}  // namespace strata
