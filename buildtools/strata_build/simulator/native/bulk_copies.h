// mbarriers and the tensor memory accelerator. A copy is done at once, by the thread that issues it.
#pragma once
#include "memory.h"
#include "tensor_map.h"

namespace strata {

class MBarrier {
 public:
  MBarrier(Warp &warp, const Op &op, u32 lane, Address at) : warp(warp), op(op), lane(lane), at(at) {}

  void start(u32 count) { save({0, count, count, 0}); }

  // Gives the phase that it was in.
  u32 change(u32 arrivals, s32 bytes) {
    State state = load();
    u32 phase = state.phase;
    if (arrivals > state.pending) fail_undefined(warp, op, lane, "arrives at an mbarrier more often than it expects");
    state.pending -= arrivals;
    state.bytes += bytes;
    if (!state.pending && !state.bytes) state = {phase ^ 1, state.expected, state.expected, 0};
    save(state);
    return phase;
  }

  bool has_passed(u32 phase) {
    if (load().phase == phase % 2) return warp.polled = true, false;
    return warp.acquire(), true;
  }

 private:
  struct State {
    u64 phase : 1, expected : 20, pending : 20;
    s64 bytes : 23;
  };

  State load() {
    bool polled = warp.polled;
    State state;
    __builtin_memcpy(&state, read_bytes(warp, op, lane, at, 8, 8, true), 8);
    warp.polled = polled;
    return state;
  }
  void save(State state) { write_bytes(warp, op, lane, at, 8, 8, &state, 0); }

  Warp &warp;
  const Op &op;
  u32 lane;
  Address at;
};

inline TensorMap read_map(Warp &warp, const Op &op, u32 lane, Address at) {
  TensorMap map;
  __builtin_memcpy(&map, locate(warp, op, lane, at, sizeof map, 64, false), sizeof map);
  return map;
}

template <class Change> void change_map(Warp &warp, const Op &op, u32 lane, Address at, Change change) {
  TensorMap map = read_map(warp, op, lane, at);
  change(map);
  write_bytes(warp, op, lane, at, sizeof map, 64, &map, 0);
}

inline void publish_map(Warp &warp, const Op &op) {
  TensorMap map = read_map(warp, op, 0, address_in<SHARED>(warp, op, 1, 1, 0));
  write_bytes(warp, op, 0, address_in<GLOBAL>(warp, op, 0, 0, 0), sizeof map, 64, &map, 0);
}

// Visits each element of a box, with its offset in shared memory, and its address or 0 if it is outside the tensor.
template <class Visit>
u32 each_element(Warp &warp, const Op &op, u32 lane, const TensorMap &map, const s32 *corner, u32 start, Visit visit) {
  constexpr u8 SIZES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};  // by the driver's numbers for types
  u32 count = 1;
  bool is_plain = map.type < sizeof SIZES && !map.interleave && map.swizzle <= 3;
  for (u32 axis = 0; axis < map.rank; axis++) {
    count *= map.box[axis];
    is_plain &= map.steps[axis] == 1;
  }
  if (!is_plain)
    fail_undefined(warp, op, lane, "has a tensor map that is packed, interleaved or strided, which is not simulated");
  u32 size = SIZES[map.type];
  if (start % 16 || corner[0] * size % 16)
    fail_undefined(warp, op, lane, "copies a box that does not start on a multiple of 16 bytes");
  for (u32 number = 0; number < count; number++) {
    u64 address = map.address;
    for (u32 axis = 0, rest = number; axis < map.rank && address; rest /= map.box[axis++]) {
      u32 index = corner[axis] + rest % map.box[axis];
      address = index < map.sizes[axis] ? address + index * (axis ? map.strides[axis - 1] : size) : 0;
    }
    u32 offset = start + number * size;
    visit(offset ^ (offset >> 7 & low_bits<u32>(map.swizzle)) << 4, address, size);
  }
  return count * size;
}

inline TensorMap map_of_copy(Warp &warp, const Op &op, u32 lane, int number, u32 rank) {
  TensorMap map = read_map(warp, op, lane, address_in<GENERIC>(warp, op, number, number, lane));
  if (map.rank != rank) fail_undefined(warp, op, lane, "is given something other than a tensor map of its rank");
  return map;
}

// With `gathers`, the coordinates are a column and four rows. Gives the bytes that were copied.
inline u32 load_tile(Warp &warp, const Op &op, u32 lane, u32 rank, bool gathers) {
  constexpr u32 FIRST_TF32 = 11;
  TensorMap map = map_of_copy(warp, op, lane, 1, rank);
  u32 start = address_in<SHARED>(warp, op, 0, 0, lane).offset, total = 0;
  for (u32 row = 0; row < (gathers ? 4 : 1); row++) {
    s32 corner[MOST_AXES];
    for (u32 axis = 0; axis < rank; axis++) corner[axis] = warp.value(op, 2 + axis + (axis ? row : 0))[lane];
    total += each_element(warp, op, lane, map, corner, start + total, [&](u32 offset, u64 address, u32 size) {
      u64 bits = map.fills_with_nan ? 0x7ff77ff77ff77ff7 : 0;  // a NaN in each of the float types
      if (address) __builtin_memcpy(&bits, locate(warp, op, lane, {GLOBAL, address}, size, size, false), size);
      if (map.type >= FIRST_TF32) bits = narrow(from_f32(bits), TF32, rn, false) << 13;
      write_bytes(warp, op, lane, {SHARED, offset}, size, size, &bits, warp.stamp(op, lane));
    });
  }
  return total;
}

template <class Put> void store_tile(Warp &warp, const Op &op, u32 lane, u32 rank, Put put) {
  TensorMap map = map_of_copy(warp, op, lane, 0, rank);
  s32 corner[MOST_AXES];
  for (u32 axis = 0; axis < rank; axis++) corner[axis] = warp.value(op, 1 + axis)[lane];
  u32 start = address_in<SHARED>(warp, op, 1 + rank, 1, lane).offset;
  each_element(warp, op, lane, map, corner, start, [&](u32 offset, u64 address, u32 size) {
    if (address) put({GLOBAL, address}, read_bytes(warp, op, lane, {SHARED, offset}, size, size), size, map.type);
  });
}

template <class Element, class Change>
void reduce_element(Warp &warp, const Op &op, u32 lane, Address at, const u8 *from, Change change) {
  Element value;
  __builtin_memcpy(&value, from, sizeof value);
  change_atomically<Element>(warp, op, lane, at, [&](Element old) { return Element(change(old, value, 0, true)); });
}

}  // namespace strata
