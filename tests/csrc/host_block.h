// In place of csrc/cuda/block.h: runs each CUDA thread as a thread of the host, with the GPU's own block size.
//
// The threads are switched at barriers, in user space, which is fast on any number of cores. ThreadSanitizer is told
// that only barriers order them. With FREQDG_UNORDERED set it is not told even that, and must report a race.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>

#include "api.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define FREQDG_TSAN(call) call
#else
#define FREQDG_TSAN(call)
#endif
#define FREQDG_UNROLL(count)
#define FREQDG_INLINE inline
#define FREQDG_LAMBDA
#define FREQDG_UNSEEN __attribute__((no_sanitize_thread, noinline))

namespace freqdg::cuda {

using Float16 = _Float16;

struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float x) {
    std::uint32_t all;
    std::memcpy(&all, &x, 4);
    bits = x == x ? (all + 0x7fff + (all >> 16 & 1)) >> 16 : 0x7fc0;
  }
  explicit operator float() const {
    const std::uint32_t all = std::uint32_t{bits} << 16;
    float x;
    std::memcpy(&x, &all, 4);
    return x;
  }
  std::uint16_t bits;
};

// As far off as the GPU's may be.
inline float rough_reciprocal(float x) { return (1 + 0x1p-23f) / x; }
inline float rough_rsqrt(float x) { return (1 - 0x1p-22f) / std::sqrt(x); }
inline void sine_and_cosine(float x, float* sine, float* cosine) {
  *sine = std::sin(M_PI * x), *cosine = std::cos(M_PI * x);
}

class Threads {
 public:
  FREQDG_UNSEEN Threads() {
    for (int i = 0; i < kThreads; ++i) {
      getcontext(contexts_ + i);
      contexts_[i].uc_stack = {std::malloc(kStack), 0, kStack};
      makecontext(contexts_ + i, loop, 0);
      FREQDG_TSAN(fibers_[i] = __tsan_create_fiber(0));
    }
  }
  static Threads& get() {
    static Threads* threads = new Threads;
    return *threads;
  }

  FREQDG_UNSEEN void run(const std::function<void(int)>& body) {
    FREQDG_TSAN(fibers_[kThreads] = __tsan_get_current_fiber());
    body_ = &body, current_ = kThreads, finished_ = 0;
    FREQDG_TSAN(__tsan_release(&body_));
    go_to(0);
    FREQDG_TSAN(__tsan_acquire(&finished_));
  }

  // Waits for the `count` threads from `first` on. One that has returned would leave the others waiting for ever.
  FREQDG_UNSEEN void wait(int first, int count, bool orders) {
    long& arrived = arrived_[count == kThreads ? kTeams : first / kTeam];
    const long round = arrived++ / count;
    [[maybe_unused]] char* token = &tokens_[round % 2];
    FREQDG_TSAN(if (orders && ordered_) __tsan_release(token));
    while (arrived < (round + 1) * count) {
      if (finished_ > 0 && count == kThreads) std::abort();
      go_to(first + (current_ + 1) % count);
    }
    FREQDG_TSAN(if (orders && ordered_) __tsan_acquire(token));
    (void)orders;
  }

  // Gives each of those threads the values of all. Like a shuffle, it orders no memory.
  FREQDG_UNSEEN void exchange(int first, int count, double value, double* values) {
    double* slots = slots_[count == kThreads][arrived_[count == kThreads ? kTeams : first / kTeam] / count % 2];
    slots[current_] = value;
    wait(first, count, count == kThreads);
    for (volatile int i = 0; i < count; i = i + 1) values[i] = slots[first + i];
  }

 private:
  static constexpr std::size_t kStack = 64 << 10;

  FREQDG_UNSEEN static void loop() {
    for (Threads& self = get();;) {
      FREQDG_TSAN(__tsan_acquire(&self.body_));
      const int thread = self.current_;
      (*self.body_)(thread);
      FREQDG_TSAN(__tsan_release(&self.finished_));
      self.done_[thread] = true;
      if (++self.finished_ == kThreads) {
        for (volatile int i = 0; i < kThreads; i = i + 1) self.done_[i] = false;
        self.go_to(kThreads);
      } else {
        self.go_to(thread);
      }
    }
  }

  FREQDG_UNSEEN void go_to(int next) {
    while (next < kThreads && done_[next]) next = (next + 1) % kThreads;
    const int previous = current_;
    if ((current_ = next) == previous) return;
    FREQDG_TSAN(__tsan_switch_to_fiber(fibers_[next], __tsan_switch_to_fiber_no_sync));
    swapcontext(contexts_ + previous, contexts_ + next);
  }

  const bool ordered_ = !std::getenv("FREQDG_UNORDERED");
  const std::function<void(int)>* body_ = nullptr;
  ucontext_t contexts_[kThreads + 1];
  void* fibers_[kThreads + 1];
  bool done_[kThreads] = {};
  int current_ = 0, finished_ = 0;
  long arrived_[kTeams + 1] = {};
  char tokens_[2];
  double slots_[2][2][kThreads];
};

struct Block {
  int thread() const { return index; }
  void barrier() const { Threads::get().wait(0, kThreads, true); }
  bool any(bool value) const {
    double values[kThreads];
    Threads::get().exchange(0, kThreads, value, values);
    return *std::max_element(values, values + kThreads) > 0;
  }

  // In the order of the shuffles' butterfly, so that sums round as they do on a GPU.
  template <class T, class F>
  T reduce(T value, F combine) const {
    double values[kTeam];
    Threads::get().exchange(index / kTeam * kTeam, kTeam, value, values);
    for (int step = kTeam / 2; step > 0; step /= 2) {
      for (int i = 0; i < step; ++i) values[i] = combine(static_cast<T>(values[i]), static_cast<T>(values[i + step]));
    }
    return static_cast<T>(values[0]);
  }
  template <class T>
  T team_sum(T value) const {
    return reduce(value, std::plus<T>());
  }
  template <class T>
  T team_max(T value) const {
    return reduce(value, [](T a, T b) { return std::max(a, b); });
  }
  float team_sum_together(float value) const { return team_sum(value); }

  int index;
};

// Blocks run last to first, so that one that needs an earlier one's results fails. Shared memory starts as NaN.
inline std::mutex one_launch;
template <int Resident, class Body>
void start(const Call&, int blocks, int shared_bytes, const Body& body) {
  const std::lock_guard lock(one_launch);
  const std::unique_ptr<char[]> shared(new char[shared_bytes]);
  for (int index = blocks - 1; index >= 0; --index) {
    std::memset(shared.get(), 0xff, shared_bytes);
    Threads::get().run([&](int thread) { body(Block{thread}, index, shared.get()); });
  }
}

int shared_limit(int) { return 227 << 10; }

}  // namespace freqdg::cuda
