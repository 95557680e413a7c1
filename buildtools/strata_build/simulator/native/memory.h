// Loads, stores, atomics and copies. Every address is checked, since global memory is the process's own.
#pragma once
#include "machine.h"

namespace strata {

// A generic address holds its space in its top byte. The constant bank is global memory here.
enum Space : u64 { GLOBAL, SHARED, LOCAL, PARAMETERS, GENERIC };
constexpr int WINDOW_BITS = 56;

struct Address {
  Space space;
  u64 offset;
};

template <Space S> INLINE Address resolve(u64 address) {
  if constexpr (S != GENERIC) return {S, S == GLOBAL ? address : u32(address)};
  u64 window = address >> WINDOW_BITS;
  return window && window < GENERIC ? Address{Space(window), address - (window << WINDOW_BITS)}
                                    : Address{GLOBAL, address};
}

// The `place`th address of an instruction, whose base is its `number`th value.
template <Space S> INLINE Address address_in(const Warp &warp, const Op &op, int number, int place, u32 lane) {
  if constexpr (S == GLOBAL || S == GENERIC) return resolve<S>(Source<u64>(warp, op, number)[lane] + op.offsets[place]);
  return resolve<S>(warp.value(op, number)[lane] + op.offsets[place]);
}

INLINE u8 *locate(Warp &warp, const Op &op, u32 lane, Address at, u32 size, u32 alignment, bool is_write) {
  const Block &block = *warp.block;
  const Launch &launch = *block.launch;
  auto require = [&](bool holds, FaultKind kind) __attribute__((always_inline)) {
    if (__builtin_expect(!holds, false)) fail(warp, op, lane, {at.offset, kind, size, is_write, alignment});
  };
  require(at.offset % alignment == 0, MISALIGNED);
  switch (at.space) {
    case SHARED:
      require(at.offset + size <= launch.shared_bytes, OUTSIDE_SHARED);
      return block.shared + at.offset;
    case LOCAL:
      require(at.offset + size <= launch.local_bytes, OUTSIDE_LOCAL);
      return block.local + u64(warp.thread(lane)) * launch.local_bytes + at.offset;
    case PARAMETERS:
      require(at.offset + size <= launch.parameter_bytes && !is_write, OUTSIDE_PARAMETERS);
      return const_cast<u8 *>(launch.parameters) + at.offset;
    default:
      u64 within = at.offset - warp.recent.start;
      if (within >= warp.recent.size || within + size > warp.recent.size)
        find_region(warp, op, lane, at.offset, size, is_write);
      return reinterpret_cast<u8 *>(at.offset);
  }
}

// A strong access is one that the program has marked as made to race: volatile, relaxed, acquiring or atomic.
INLINE void note_strong_read(Warp &warp, Address at) {
  warp.polled = true;
  warp.block->polled_global |= at.space == GLOBAL;
}

INLINE const u8 *read_bytes(Warp &warp, const Op &op, u32 lane, Address at, u32 size, u32 alignment,
                            bool is_strong = false) {
  const u8 *bytes = locate(warp, op, lane, at, size, alignment, false);
  const Block &block = *warp.block;
  if (is_strong) note_strong_read(warp, at);
  if (at.space != SHARED || !block.written) return bytes;
  // Most reads are of what a barrier has settled, and that takes one comparison a byte.
  const Stamp born = block.born, settled = block.settled, own = warp.stamp(op, lane);
  const Stamp *written = block.written + at.offset;
  u64 unsettled = 0;
  for (u32 i = 0; i < size; i++) unsettled |= written[i] - born >= settled - born;
  if (unsettled) check_read(warp, op, lane, at.offset, size, is_strong);
  if (is_strong) return bytes;
  // A warp runs until it must wait, so a write that races with a read finds the first reader there.
  const Stamp in_step = warp.seen.of[warp.index];
  Stamp *read = block.read + at.offset;
  for (u32 i = 0; i < size; i++) {
    bool is_own_warps = (read[i] ^ own) % (1 << THREAD_BITS) < LANES;
    read[i] = read[i] < (is_own_warps ? in_step : settled) ? own : read[i];
  }
  return bytes;
}

// `stamp` is 0 for a strong write.
INLINE void write_bytes(Warp &warp, const Op &op, u32 lane, Address at, u32 size, u32 alignment, const void *bytes,
                        Stamp stamp) {
  u8 *target = locate(warp, op, lane, at, size, alignment, true);
  if (at.space == SHARED && warp.block->written)
    check_write(warp, op, lane, at.offset, size, static_cast<const u8 *>(bytes), stamp);
  if (at.space == GLOBAL) warp.block->wrote_global = true;
  __builtin_memcpy(target, bytes, size);
}

// With `MAY_OVERHANG`, all but the first byte may be past a storage's end. See ptx/word_swaps.py.
template <Space S, class Element, class Raw, int COUNT, bool IS_STRONG, bool MAY_OVERHANG>
INLINE void load(Warp &warp, const Op &op, u32 mask) {
  Result<Raw> results[COUNT];
  EACH_LANE_OF(mask) {
    Element elements[COUNT];
    constexpr u32 size = sizeof elements;
    Address at = address_in<S>(warp, op, COUNT, 0, lane);
    u32 needed = MAY_OVERHANG && at.space == GLOBAL ? 1 : size;
    __builtin_memcpy(elements, read_bytes(warp, op, lane, at, needed, size, IS_STRONG), size);
    for (int i = 0; i < COUNT; i++) results[i].set(lane, elements[i]);
  }
  for (int i = 0; i < COUNT; i++) results[i].store(warp, op, i, mask);
  if (IS_STRONG) warp.acquire();
}

template <Space S, class Element, class Raw, int COUNT, bool IS_STRONG>
INLINE void store(Warp &warp, const Op &op, u32 mask) {
  EACH_LANE_OF(mask) {
    Element elements[COUNT];
    constexpr u32 size = sizeof elements;
    for (int i = 0; i < COUNT; i++) elements[i] = Source<Raw>(warp, op, 1 + i)[lane];
    write_bytes(warp, op, lane, address_in<S>(warp, op, 0, 0, lane), size, size, elements,
                IS_STRONG ? 0 : warp.stamp(op, lane));
  }
}

template <class Element, class Change>
INLINE Element change_atomically(Warp &warp, const Op &op, u32 lane, Address at, Change change) {
  constexpr u32 size = sizeof(Element);
  auto *cell = reinterpret_cast<Element *>(locate(warp, op, lane, at, 1, size, true));
  Element old = __atomic_load_n(cell, __ATOMIC_SEQ_CST);
  if (at.space == SHARED && warp.block->written) {
    Element fresh = change(old);
    check_read(warp, op, lane, at.offset, size, true);
    check_write(warp, op, lane, at.offset, size, reinterpret_cast<const u8 *>(&fresh), 0);
  }
  for (;;) {
    Element fresh = change(old);
    if (fresh == old) return old;
    if (__atomic_compare_exchange_n(cell, &old, fresh, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) break;
  }
  warp.block->wrote_global |= at.space == GLOBAL;
  return old;
}

// `change(old, b, c, is_global)` gives the new value. Only a compare-and-swap has a `c`.
template <Space S, class Element, class Raw, int COUNT, bool RETURNS, int OPERANDS, class Change>
INLINE void atomic(Warp &warp, const Op &op, u32 mask, Change change) {
  constexpr int base = RETURNS ? COUNT : 0;
  Result<Raw> results[COUNT];
  EACH_LANE_OF(mask) {
    Address at = address_in<S>(warp, op, base, 0, lane);
    constexpr u32 size = COUNT * sizeof(Element);
    u32 needed = size;
    if (OPERANDS == 2 && size == 4 && at.space == GLOBAL)  // a word's swap needs only the bytes that it would change
      needed = 1 + highest_bit(warp.value(op, base + 1)[lane] ^ warp.value(op, base + 2)[lane]) / 8;
    locate(warp, op, lane, at, needed, size, true);
    if (RETURNS) note_strong_read(warp, at);
    for (int i = 0; i < COUNT; i++, at.offset += sizeof(Element)) {
      Raw b = Source<Raw>(warp, op, base + 1 + i)[lane];
      Raw c = Source<Raw>(warp, op, base + OPERANDS + i)[lane];
      auto changed = [&](Element old) { return Element(change(Raw(old), b, c, at.space == GLOBAL)); };
      results[i].set(lane, change_atomically<Element>(warp, op, lane, at, changed));
    }
  }
  for (int i = 0; RETURNS && i < COUNT; i++) results[i].store(warp, op, i, mask);
  if (RETURNS) warp.acquire();
}

// The bytes arrive at once. Until the thread has waited for them, a read of them is a fault.
template <class Given> INLINE void copy_async(Warp &warp, const Op &op, u32 mask, Given given_bytes) {
  EACH_LANE_OF(mask) {
    u8 bytes[16] = {};
    u32 size = warp.value(op, 2)[lane];
    u32 given = given_bytes(lane, size);
    if (size > sizeof bytes || given > size) fail_undefined(warp, op, lane, "copies more bytes than its target has");
    if (given)
      __builtin_memcpy(bytes, read_bytes(warp, op, lane, address_in<GLOBAL>(warp, op, 1, 1, lane), given, size), given);
    Address at = address_in<SHARED>(warp, op, 0, 0, lane);
    write_bytes(warp, op, lane, at, size, size, bytes, warp.stamp(op, lane) | IN_FLIGHT);
    if (warp.block->written) start_copy(warp, lane, at.offset, size);
  }
}

}  // namespace strata
