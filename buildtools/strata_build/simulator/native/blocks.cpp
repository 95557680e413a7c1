// Runs one block: its warps take turns, and each runs until it must wait.
#include <cstring>

#include "engine.h"

namespace strata {
namespace {

// In loops taken. One that polls memory counts for more, so that a wait is soon seen to be one.
constexpr u32 TURN = 256, SLICE = 4096, POLL = 128;
constexpr u32 NOWHERE = ~0u;

u64 rounded(u64 size) { return (size + 127) / 128 * 128; }

struct Group {
  u32 place, lanes;
  u32 next;  // where the next group is, which this one joins if it gets there
};

u32 lanes_at(const Lanes &warp, u32 place) {
  alignas(64) u32 is_there[LANES];
  EACH_LANE is_there[lane] = -u32(warp.place[lane] == place);
  return lanes_where(is_there);
}

u32 earliest_place(const Lanes &warp, u32 lanes) {
  u32 place = NOWHERE;
  EACH_LANE place = least(place, warp.place[lane] | ((lanes >> lane & 1) - 1));
  return place;
}

Group earliest(const Lanes &warp, u32 ready) {
  u32 place = earliest_place(warp, ready);
  u32 lanes = lanes_at(warp, place) & ready;
  return {place, lanes, lanes == ready ? NOWHERE : earliest_place(warp, ready & ~lanes)};
}

void move(Lanes &warp, u32 lanes, u32 place) {
  EACH_LANE warp.place[lane] = lanes >> lane & 1 ? place : warp.place[lane];
}

// Those of the lanes that are present whose partners all are.
u32 gathered(RunningWarp &warp, const Op &op, u32 present) {
  u32 absent = warp.live & ~present;
  if (op.flow == WHOLE_WARP || op.flow == WHOLE_WARP_ANYWHERE) return absent ? 0 : present;
  const Op *ops = warp.block->launch->ops;
  u32 complete = 0;
  EACH_LANE_OF(present) {
    const Op &own = warp.stalled >> lane & 1 ? ops[warp.place[lane]] : op;
    u32 members = warp.value(own, own.value_count - 1)[lane];
    if (!(members >> lane & 1)) fail_undefined(warp, own, lane, "is not in its own mask of members");
    if (!(members & absent)) complete |= 1u << lane;
  }
  return complete;
}

bool all_are_members(RunningWarp &warp, const Op &op) {
  if (op.flow == WHOLE_WARP || op.flow == WHOLE_WARP_ANYWHERE) return true;
  const u32 *members = warp.value(op, op.value_count - 1);
  u32 common = ALL_LANES;
  EACH_LANE common &= members[lane];
  return common == ALL_LANES;
}

// The lanes wait at `op` for their partners, or go on with them.
void gather(RunningWarp &warp, const Op &op, u32 arriving) {
  const Op *ops = warp.block->launch->ops;
  bool is_anywhere = op.flow == MEMBERS_ANYWHERE || op.flow == WHOLE_WARP_ANYWHERE;
  u32 present = arriving;
  EACH_LANE_OF(warp.stalled) {
    const Op &own = ops[warp.place[lane]];
    if (&own == &op || (is_anywhere && own.function == op.function)) present |= 1u << lane;
  }
  u32 complete = gathered(warp, op, present);
  warp.stalled = (warp.stalled | present) & ~complete;
  if (complete) op.function(warp, op, complete);
  EACH_LANE_OF(complete) warp.place[lane]++;
}

enum class Pause { REGROUP, POLLED, TURN_OVER };

// Runs lanes that are at one place until they part, wait or meet others.
Pause run_group(RunningWarp &warp, Group group, u32 &loops) {
  RunningBlock &block = running(*warp.block);
  const Op *ops = block.launch->ops;
  u32 place = group.place;
  for (; place < group.next; place++) {
    const Op &op = ops[place];
    u32 active = op.guard < 0 ? group.lanes : group.lanes & (lanes_where(warp.at(op.guard)) ^ op.inversion);
    if (!active) continue;
    block.instructions += op.is_counted * __builtin_popcount(active);
    switch (op.flow) {
      case STORE:
        EACH_LANE warp.last_store[lane] = active >> lane & 1 ? place : warp.last_store[lane];
        [[fallthrough]];
      case PLAIN:
        op.function(warp, op, active);
        continue;
      case BRANCH: {
        bool is_loop = op.target <= place;
        Pause pause = !is_loop          ? Pause::REGROUP
                      : warp.polled     ? Pause::POLLED
                      : ++loops >= TURN ? Pause::TURN_OVER
                                        : Pause::REGROUP;
        block.work += is_loop ? warp.polled ? POLL : 1 : 0;
        if (active == group.lanes && pause == Pause::REGROUP) {
          place = op.target - 1;
          continue;
        }
        move(warp, group.lanes, place + 1);
        move(warp, active, op.target);
        return pause;
      }
      case EXIT:
        move(warp, group.lanes, place + 1);
        warp.live &= ~active;
        warp.stalled = 0;  // they may have waited for these
        if (!warp.live) release_barriers(block);
        return Pause::REGROUP;
      default:
        if (active == ALL_LANES && all_are_members(warp, op)) {
          op.function(warp, op, active);
          if (warp.barrier == NO_BARRIER) continue;
          move(warp, active, place + 1);
        } else {
          move(warp, group.lanes, place + 1);
          move(warp, active, place);
          gather(warp, op, active);
        }
        return Pause::REGROUP;
    }
  }
  move(warp, group.lanes, place);
  return Pause::REGROUP;
}

// From Volta on, lanes that wait in a loop make way for the rest of their warp. On Pascal they do not.
void take_turn(RunningWarp &warp) {
  u32 loops = 0, waiting = 0;
  while (u32 ready = warp.barrier == NO_BARRIER ? warp.live & ~warp.stalled & ~waiting : 0) {
    Group group = earliest(warp, ready);
    Pause pause = run_group(warp, group, loops);
    if (pause == Pause::REGROUP) continue;
    warp.polled = false;
    if (pause == Pause::TURN_OVER || warp.block->launch->moves_together) return;
    waiting |= lanes_at(warp, earliest_place(warp, group.lanes)) & group.lanes;
  }
}

void mix(u64 (&sums)[8], const void *start, u64 size) {
  auto *words = static_cast<const u64 *>(start);
  for (u64 i = 0; i < size / 64; i++, words += 8)
    for (int j = 0; j < 8; j++) sums[j] = (sums[j] ^ sums[j] >> 29 ^ words[j]) * 0x9e3779b97f4a7c15;
}

}  // namespace

RunningBlock::RunningBlock(const Launch &given) : Block{&given} {
  u32 count = (given.block[0] * given.block[1] * given.block[2] + LANES - 1) / LANES;
  u64 registers = u64(count) * given.register_bytes;
  memory_size = registers + rounded(given.shared_bytes) + rounded(u64(count) * LANES * given.local_bytes) + 256;
  memory.reset(static_cast<u8 *>(aligned_alloc(128, memory_size)));
  if (!memory) throw std::bad_alloc();
  shared = memory.get() + registers;
  local = shared + rounded(given.shared_bytes);
  if (given.checks && given.shared_bytes) {
    stamps.resize(2 * u64(given.shared_bytes));
    written = stamps.data();
    read = written + given.shared_bytes;
  }
  warps.resize(count);
  for (u32 i = 0; i < count; i++) {
    Warp &warp = warps[i];
    warp = {{memory.get() + u64(i) * given.register_bytes, const_cast<u8 *>(given.constants)}, this, i};
  }
}

void RunningBlock::start(u64 given) {
  number = given;
  index[0] = number % launch->grid[0];
  index[1] = number / launch->grid[0] % launch->grid[1];
  index[2] = number / launch->grid[0] / launch->grid[1];
  // Time goes on from the last block that was here, so its stamps need no clearing.
  born = now += TICK;
  settled = now += TICK;
  memset(memory.get(), 0, memory_size);
  memset(barriers, 0, sizeof barriers);
  u32 threads = launch->block[0] * launch->block[1] * launch->block[2];
  for (RunningWarp &warp : warps) {
    static_cast<Lanes &>(warp) = {{}, low_bits<u32>(threads - warp.thread(0)), 0, NO_BARRIER};
    memset(warp.last_store, 0, sizeof warp.last_store);
    for (Stamp &time : warp.seen.of) time = settled;
    warp.polled = false;
    warp.copies.clear();
  }
  repeats = {};
  is_stuck = false;
}

u64 RunningBlock::fingerprint() const {
  u64 sums[8] = {}, whole = 0;
  mix(sums, memory.get(), memory_size);
  for (const RunningWarp &warp : warps) {
    u64 state[8] = {warp.live, warp.stalled, u64(warp.barrier)};
    mix(sums, warp.place, sizeof warp.place);
    mix(sums, warp.carry, sizeof warp.carry);
    mix(sums, state, sizeof state);
  }
  for (u64 sum : sums) whole = (whole ^ whole >> 29 ^ sum) * 0x9e3779b97f4a7c15;
  return whole;
}

Slice run_slice(RunningBlock &block, const std::atomic<bool> &is_stopped) {
  if (setjmp(block.on_fault)) return Slice::FAULTED;
  block.wrote_global = block.polled_global = false;
  for (block.work = 0; block.work < SLICE && !is_stopped;) {
    bool moved = false, is_live = false;
    for (RunningWarp &warp : block.warps) {
      is_live |= warp.live != 0;
      if (warp.barrier != NO_BARRIER || !(warp.live & ~warp.stalled)) continue;
      take_turn(warp);
      moved = true;
    }
    if (!is_live) return Slice::FINISHED;
    if (!moved) fail_unreached(block);
  }
  return Slice::UNFINISHED;
}

Fault hang_of(const RunningBlock &block) {
  Fault fault{};
  for (const RunningWarp &warp : block.warps) {
    u32 ready = warp.live & ~warp.stalled;
    if (!warp.live || (fault.kind && (warp.barrier != NO_BARRIER || !ready))) continue;
    Group group = earliest(warp, ready ? ready : warp.live);
    fault = {.kind = HANG, .thread = warp.thread(__builtin_ctz(group.lanes)), .op = group.place};
    memcpy(fault.block, block.index, sizeof fault.block);
    if (block.launch->moves_together && ready && group.next != NOWHERE) {
      fault.kind = HANG_IN_STEP;
      fault.other_thread = warp.thread(__builtin_ctz(lanes_at(warp, group.next) & ready));
      fault.other_op = group.next;
      break;
    }
  }
  return fault;
}

void fail(Warp &warp, const Op &op, u32 lane, Fault fault) {
  RunningBlock &block = running(*warp.block);
  fault.thread = warp.thread(lane);
  fault.op = warp.number_of(op);
  memcpy(fault.block, block.index, sizeof fault.block);
  block.fault = fault;
  longjmp(block.on_fault, 1);
}

void fail_undefined(Warp &warp, const Op &op, u32 lane, const char *why) {
  Fault fault{.kind = UNDEFINED};
  strncpy(fault.text, why, sizeof fault.text - 1);
  fail(warp, op, lane, fault);
}

}  // namespace strata
