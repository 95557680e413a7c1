// Spreads a launch's blocks over threads. A block that waits for another is set aside, so that the other can start.
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "engine.h"

namespace strata {

// As `GridProgress` in engine.py.
struct Progress {
  u64 blocks, instructions;
};

class Grid {
 public:
  explicit Grid(const Launch &given) : launch(given), total(u64(given.grid[0]) * given.grid[1] * given.grid[2]) {
    working = least<u64>(least(launch.workers, launch.most_resident), total);
    for (u32 count = working; count--;) threads.emplace_back([this] { work(); });
  }

  ~Grid() {
    stop({});
    for (std::thread &thread : threads) thread.join();
  }

  bool wait(double seconds, Progress &so_far, Fault &found) {
    std::unique_lock held(lock);
    bool is_over = ended.wait_for(held, std::chrono::duration<double>(seconds), [&] { return !working; });
    so_far = progress;
    found = fault;
    return is_over;
  }

 private:
  using Held = std::unique_ptr<RunningBlock>;

  void work() {
    Rounding::set(rn);
    try {
      run_blocks();
    } catch (const std::bad_alloc &) {
      Fault lack{.kind = UNDEFINED};
      strcpy(lack.text, "needs more memory than this machine has");
      stop(lack);
    }
    std::lock_guard held(lock);
    if (!--working) ended.notify_all();
  }

  void run_blocks() {
    Held spare;
    bool makes_way = false;
    while (Held block = take(spare, makes_way)) {
      Slice slice;
      do slice = run_once(*block);
      while (slice == Slice::UNFINISHED && !block->polled_global && !block->is_stuck && !is_stopped);
      if (slice == Slice::FAULTED) stop(block->fault);
      makes_way = slice == Slice::UNFINISHED;
      std::lock_guard held(lock);
      busy--;
      progress.instructions += std::exchange(block->instructions, 0);
      progress.blocks += slice == Slice::FINISHED;
      if (makes_way) aside.push_back(std::move(block));
      else spare = std::move(block);
      changed.notify_all();
    }
  }

  // A block is stuck if its whole state came round again while no block changed global memory.
  Slice run_once(RunningBlock &block) {
    u64 current = epoch;
    if (std::exchange(block.epoch, current) != current) block.repeats = {};
    Slice slice = run_slice(block, is_stopped);
    if (block.wrote_global) epoch++;
    block.is_stuck = slice == Slice::UNFINISHED && !block.wrote_global && block.repeats.sees(block.fingerprint());
    return slice;
  }

  Held take(Held &spare, bool prefers_new) {
    std::unique_lock held(lock);
    while (!is_stopped && progress.blocks < total) {
      auto next =
          std::ranges::find_if(aside, [&](const Held &each) { return !each->is_stuck || each->epoch != epoch; });
      bool may_start = started < total && started - progress.blocks < launch.most_resident;
      if (may_start && (prefers_new || next == aside.end())) {
        u64 number = started++;
        busy++;
        held.unlock();
        Held block = spare ? std::move(spare) : std::make_unique<RunningBlock>(launch);
        block->start(number);
        return block;
      }
      if (next != aside.end()) {
        Held block = std::move(*next);
        aside.erase(next);
        busy++;
        return block;
      }
      if (busy) changed.wait(held);
      else give_up();
    }
    return nullptr;
  }

  // Of the stuck blocks, one whose warp holds itself up is the cause, if there is any.
  void give_up() {
    for (const Held &block : aside)
      if (Fault hang = hang_of(*block); hang.kind > fault.kind) fault = hang;
    fault.address = total - started;
    is_stopped = true;
    changed.notify_all();
  }

  void stop(const Fault &why) {
    std::lock_guard held(lock);
    if (!is_stopped.exchange(true)) fault = why;
    changed.notify_all();
  }

  const Launch launch;
  const u64 total;
  std::vector<std::thread> threads;
  std::atomic<bool> is_stopped = false;
  std::atomic<u64> epoch = 0;

  std::mutex lock;  // for all below
  std::condition_variable changed, ended;
  std::deque<Held> aside;
  u64 started = 0;
  u32 working, busy = 0;
  Progress progress{};
  Fault fault{};
};

#pragma GCC visibility push(default)
extern "C" {
Grid *strata_start_grid(const Launch *launch) { return new Grid(*launch); }
bool strata_wait_for_grid(Grid *grid, double seconds, Progress *progress, Fault *fault) {
  return grid->wait(seconds, *progress, *fault);
}
void strata_end_grid(Grid *grid) { delete grid; }
}
#pragma GCC visibility pop

}  // namespace strata
