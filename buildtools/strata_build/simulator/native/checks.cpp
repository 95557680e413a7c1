// The slow paths of the checks on memory: which storage an address is in, and whether two accesses are in order.
#include <algorithm>
#include <cstring>

#include "engine.h"

namespace strata {
namespace {

u32 thread_of(Stamp stamp) { return stamp % (1 << THREAD_BITS); }

bool comes_before(Stamp stamp, const Warp &warp, u32 lane) {
  u32 thread = thread_of(stamp);
  if (stamp >= IN_FLIGHT) return false;
  if (stamp < warp.block->settled || thread == warp.thread(lane)) return true;
  if (thread / LANES == warp.index && warp.block->launch->moves_together) return true;
  return stamp < warp.seen.of[thread / LANES];
}

[[noreturn]] void fail_beside(Warp &warp, const Op &op, u32 lane, u32 address, u32 size, bool is_write, Stamp other) {
  FaultKind kind = other >= IN_FLIGHT ? COPY_IN_FLIGHT : RACE;
  fail(warp, op, lane, {address, kind, size, is_write, thread_of(other), u32(other % TICK >> THREAD_BITS)});
}

}  // namespace

void find_region(Warp &warp, const Op &op, u32 lane, u64 address, u32 size, bool is_write) {
  const Region *first = warp.block->launch->regions, *end = first + warp.block->launch->region_count;
  const Region *after = std::partition_point(first, end, [&](Region each) { return each.start <= address; });
  Region region = after == first ? Region{} : after[-1];
  u64 within = address - region.start;
  if (within >= region.size || within + size > region.size)
    fail(warp, op, lane, {address, OUTSIDE_GLOBAL, size, is_write});
  warp.recent = region;
}

void check_read(Warp &warp, const Op &op, u32 lane, u32 address, u32 size, bool is_strong) {
  const Block &block = *warp.block;
  for (u32 at = address; at < address + size; at++) {
    Stamp stamp = block.written[at];
    if (stamp < block.born) fail(warp, op, lane, {at, NEVER_WRITTEN, size});
    if (!comes_before(stamp, warp, lane)) fail_beside(warp, op, lane, at, size, false, stamp);
  }
}

void check_write(Warp &warp, const Op &op, u32 lane, u32 address, u32 size, const u8 *bytes, Stamp stamp) {
  const Block &block = *warp.block;
  Stamp *written = block.written + address;
  const Stamp *read = block.read + address;
  // Triton has several threads store one value, and no order among such stores can show.
  if (written[0] >= block.born && written[size - 1] >= block.born && !memcmp(block.shared + address, bytes, size))
    stamp = 0;
  Stamp latest = 0;
  for (u32 i = 0; i < size; i++) latest = most(latest, read[i]);
  for (u32 i = 0; stamp && latest >= block.settled && i < size; i++)
    if (!comes_before(read[i], warp, lane)) fail_beside(warp, op, lane, address + i, size, true, read[i]);
  std::fill_n(written, size, stamp ? stamp : block.born);
}

void start_copy(Warp &warp, u32 lane, u32 address, u32 size) {
  running(warp).copies.push_back({lane, running(warp).committed[lane], address, size});
}

void commit_copies(Warp &warp, u32 mask) { EACH_LANE_OF(mask) running(warp).committed[lane]++; }

void land_copies(Warp &given, u32 mask, s32 groups_left) {
  RunningWarp &warp = running(given);
  const Block &block = *warp.block;
  std::erase_if(warp.copies, [&](Copy copy) {
    if (!(mask >> copy.lane & 1) || s32(warp.committed[copy.lane] - copy.group) <= groups_left) return false;
    for (Stamp *stamp = block.written + copy.address; stamp < block.written + copy.address + copy.size; stamp++)
      if (*stamp >= IN_FLIGHT) *stamp = block.now | *stamp % TICK;
    return true;
  });
}

}  // namespace strata
