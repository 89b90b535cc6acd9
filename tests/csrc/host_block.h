// In place of csrc/cuda/block.h: runs each CUDA thread as a thread of the host, with the GPU's own block size.
//
// The threads are switched at barriers, in user space, which is fast on any number of cores. ThreadSanitizer is told
// that only barriers order them. With FREQDG_UNORDERED set it is not told even that, and must report a race.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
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

inline Word two_bfloat16(float low, float high) { return BFloat16(low).bits | Word{BFloat16(high).bits} << 16; }
inline void fetch_into_l2(const void*) {}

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
    long& arrived = arrived_[group(first, count)];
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
  template <class T>
  FREQDG_UNSEEN void exchange(int first, int count, T value, T* values) {
    auto* slots = slots_[count == kThreads ? 2 : count == 32][arrived_[group(first, count)] / count % 2];
    *reinterpret_cast<T*>(slots[current_]) = value;
    wait(first, count, count == kThreads);
    for (volatile int i = 0; i < count; i = i + 1) values[i] = *reinterpret_cast<T*>(slots[first + i]);
  }

 private:
  static constexpr std::size_t kStack = 64 << 10;

  static int group(int first, int count) {
    return count == kTeam ? first / kTeam : count == 32 ? kTeams + 1 + first / 32 : kTeams;
  }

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
  long arrived_[kTeams + 1 + kWarps] = {};
  char tokens_[2];
  alignas(8) char slots_[3][2][kThreads][24];
};

struct Block {
  int thread() const { return index; }
  void barrier() const { Threads::get().wait(0, kThreads, true); }
  bool any(bool value) const {
    double values[kThreads];
    Threads::get().exchange<double>(0, kThreads, value, values);
    return *std::max_element(values, values + kThreads) > 0;
  }

  // In the order of the shuffles' butterfly, so that sums round as they do on a GPU.
  template <class T, class F>
  T reduce(T value, F combine) const {
    double values[kTeam];
    Threads::get().exchange<double>(index / kTeam * kTeam, kTeam, value, values);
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

  template <class T>
  T swap(T value, int distance) const {
    T values[32];
    Threads::get().exchange(index / 32 * 32, 32, value, values);
    return values[index % 32 ^ distance];
  }
  // Like a tensor core, it truncates TF32 operands and its sums.
  template <bool Half>
  void multiply(float (&c)[4], const Word (&a)[4], Word b0, Word b1) const {
    std::array<Word, 6> lanes[32];
    Threads::get().exchange(index / 32 * 32, 32, {a[0], a[1], a[2], a[3], b0, b1}, lanes);
    const auto number = [](Word word, int part) -> double {
      word = !Half ? word & 0xffffe000 : part ? word & 0xffff0000 : word << 16;
      float x;
      return std::memcpy(&x, &word, 4), x;
    };
    for (int i = 0; i < 4; ++i) {
      double total = c[i];
      for (int k = 0; k < 8 << Half; ++k) {
        const int t = k % 4, word = k / 4 % 2, column = index % 4 * 2 + i % 2;
        total += number(lanes[index % 32 / 4 * 4 + t][2 * word + i / 2], k / 8) *
                 number(lanes[4 * column + t][4 + word], k / 8);
      }
      c[i] = std::abs(c[i] = static_cast<float>(total)) > std::abs(total) ? std::nextafter(c[i], 0.0f) : c[i];
    }
  }
  void multiply(double& c0, double& c1, double a, double b) const {
    std::array<double, 2> lanes[32];
    Threads::get().exchange(index / 32 * 32, 32, {a, b}, lanes);
    for (int t = 0; t < 4; ++t) {
      c0 += lanes[index % 32 / 4 * 4 + t][0] * lanes[index % 4 * 8 + t][1];
      c1 += lanes[index % 32 / 4 * 4 + t][0] * lanes[index % 4 * 8 + 4 + t][1];
    }
  }

  // A copy is done at once, so only a GPU can show that a wait is missing.
  void start_copy(void* to, const void* from) const { std::memcpy(to, from, 16); }
  void end_copies() const {}
  template <int Pending>
  void wait_for_copies() const {}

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

inline int shared_limit_of(int) { return 227 << 10; }

}  // namespace freqdg::cuda
