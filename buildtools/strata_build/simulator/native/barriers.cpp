// A block's barriers, and what is wrong when not all of its threads reach one.
#include "engine.h"

namespace strata {
namespace {

u32 live_warps(const RunningBlock &block) {
  u32 live = 0;
  for (const RunningWarp &warp : block.warps) live |= u32(warp.live != 0) << warp.index;
  return live;
}

// Whether `goal` can follow `start` without a loop being taken.
bool leads_to(const Launch &launch, u32 start, u32 goal) {
  std::vector<bool> reached(goal + 1);
  reached[start] = true;
  for (u32 place = start; place < goal; place++) {
    const Op &op = launch.ops[place];
    if (!reached[place]) continue;
    if (op.flow == BRANCH && op.target > place && op.target <= goal) reached[op.target] = true;
    if (op.guard >= 0 || (op.flow != BRANCH && op.flow != EXIT)) reached[place + 1] = true;
  }
  return reached[goal];
}

// A thread that has returned is not waited for. One that went round the barrier and on with the work is a fault.
void check_ended_threads(RunningBlock &block, RunningWarp &waiter) {
  const Launch &launch = *block.launch;
  u32 cleared = 0;
  for (RunningWarp &warp : block.warps)
    EACH_LANE_OF(~warp.live) {
      u32 store = warp.last_store[lane];
      if (store <= waiter.barrier_op || store == cleared) continue;
      if (leads_to(launch, waiter.barrier_op, store)) {
        Fault fault{.kind = SKIPPED_BARRIER, .other_thread = warp.thread(lane), .other_op = store};
        fail(waiter, launch.ops[waiter.barrier_op], __builtin_ctz(waiter.live), fault);
      }
      cleared = store;
    }
}

// `bar.sync` promises that the whole block is at one instruction, and `barrier.sync` does not.
void check_same_instruction(RunningBlock &block, RunningWarp &first, int number) {
  const Op *ops = block.launch->ops;
  for (RunningWarp &warp : block.warps) {
    if (warp.barrier != number || warp.barrier_op == first.barrier_op || ops[warp.barrier_op].flow != WHOLE_WARP)
      continue;
    Fault fault{
        .kind = OTHER_BARRIER, .other_thread = warp.thread(__builtin_ctz(warp.live)), .other_op = warp.barrier_op};
    fail(first, ops[first.barrier_op], __builtin_ctz(first.live), fault);
  }
}

void release(RunningBlock &block, int number) {
  Barrier &barrier = block.barriers[number];
  const Op *ops = block.launch->ops;
  u32 waiters = 0;
  for (RunningWarp &warp : block.warps) {
    if (warp.barrier != number) continue;
    if (!waiters && !barrier.threads && ops[warp.barrier_op].flow == WHOLE_WARP) {
      check_same_instruction(block, warp, number);
      check_ended_threads(block, warp);
    }
    waiters |= 1u << warp.index;
    warp.barrier = NO_BARRIER;
    warp.seen.join(barrier.clock);
    if (barrier.reduction == NO_REDUCTION) continue;
    bool holds = barrier.reduction == ALL ? barrier.votes == barrier.voters : barrier.votes != 0;
    u32 *result = warp.value(ops[warp.barrier_op], 0);
    EACH_LANE result[lane] = barrier.reduction == COUNT ? barrier.votes : -u32(holds);
  }
  if (waiters == live_warps(block)) {
    block.settled = block.now += TICK;
    for (RunningWarp &warp : block.warps) warp.seen.of[warp.index] = block.settled;
  }
  barrier = {};
}

bool is_complete(const RunningBlock &block, const Barrier &barrier) {
  if (barrier.threads) return u32(__builtin_popcount(barrier.warps)) * LANES >= barrier.threads;
  return barrier.warps && !(live_warps(block) & ~barrier.warps);
}

}  // namespace

void arrive(Warp &given, const Op &op, u32 mask, Arrival arrival) {
  RunningWarp &warp = running(given);
  RunningBlock &block = running(*warp.block);
  if (arrival.barrier >= BARRIERS || arrival.threads % LANES)
    fail_undefined(warp, op, __builtin_ctz(mask), "names a barrier above 15, or a count that is no multiple of 32");
  Barrier &barrier = block.barriers[arrival.barrier];
  barrier.warps |= 1u << warp.index;
  barrier.threads = arrival.threads;
  barrier.reduction = arrival.reduction;
  barrier.voters += __builtin_popcount(mask);
  barrier.votes += __builtin_popcount(mask & arrival.votes);
  warp.synchronize();
  barrier.clock.join(warp.seen);
  warp.barrier = arrival.waits ? arrival.barrier : NO_BARRIER;
  warp.barrier_op = warp.number_of(op);
  if (is_complete(block, barrier)) release(block, arrival.barrier);
}

void release_barriers(RunningBlock &block) {
  for (int number = 0; number < BARRIERS; number++)
    if (is_complete(block, block.barriers[number])) release(block, number);
}

// No thread can move. It names one that waits, and one that it waits for.
void fail_unreached(RunningBlock &block) {
  auto place_of = [](const RunningWarp &warp, u32 lane) {
    return warp.barrier == NO_BARRIER ? warp.place[lane] : warp.barrier_op;
  };
  RunningWarp *first = nullptr;
  for (RunningWarp &warp : block.warps)
    if (warp.live && (!first || (warp.stalled && !first->stalled))) first = &warp;
  u32 own = __builtin_ctz(first->live), place = place_of(*first, own);
  Fault fault{.kind = NOT_REACHED, .other_thread = ~0u};
  for (RunningWarp &warp : block.warps)
    EACH_LANE_OF(first->stalled && &warp != first ? 0 : warp.live) {
      if (fault.other_thread != ~0u || place_of(warp, lane) == place) continue;
      fault.other_thread = warp.thread(lane);
      fault.other_op = place_of(warp, lane);
    }
  fail(*first, block.launch->ops[place], own, fault);
}

}  // namespace strata
