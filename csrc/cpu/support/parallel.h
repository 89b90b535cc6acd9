// Splitting work among torch's threads. Splits depend on sizes and the thread count alone, so results repeat.
#pragma once

#include "support/simd.h"

namespace freqdg::FREQDG_ISA {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// The index-th of `parts` near-equal pieces of [0, total).
inline Range share(Index total, Index parts, Index index) {
  return {total * index / parts, total * (index + 1) / parts};
}

// The threads worth waking for about this many floating-point operations.
inline Index useful_threads(const Runtime& runtime, double operations) {
  constexpr double kOperationsPerThread = 1 << 18;
  return static_cast<Index>(max(1.0, min(static_cast<double>(runtime.threads), operations / kOperationsPerThread)));
}

template <class F>
void parallel(const Runtime& runtime, Index tasks, F body) {
  const Runtime::Body run_range = [](Index begin, Index end, void* context) {
    for (Index task = begin; task < end; ++task) (*static_cast<F*>(context))(task);
  };
  runtime.run(tasks, run_range, &body);
}

// The threads that share one task's inner loops: one, unless there are too few tasks to go round. Each member has
// scratch of its own, numbered from `first`.
struct Team {
  // body(which of `size` shares, the member's number)
  template <class F>
  void run(F body) const {
    parallel(runtime, size, [&](Index part) { body(part, first + part); });
  }

  const Runtime& runtime;
  Index first, size;
};

// Whether `items` equal tasks would leave over a tenth of the threads' time idle.
inline bool leaves_idle(Index items, Index threads) { return 10 * items < 9 * round_up(items, threads); }

template <class T>
T* allocate(Runtime& runtime, Index count) {
  return static_cast<T*>(runtime.allocate(count * sizeof(T)));
}

// A private array of `count` elements for each task. Separate cache lines are not enough: a core's prefetcher runs
// several strides past the end of its array, and would keep taking the next task's lines away. So an untouched gap
// follows each array.
template <class T>
class PerTask {
 public:
  PerTask(Runtime& runtime, Index tasks, Index count)
      : bytes_(with_gap(round_up(count * sizeof(T), 64))), memory_(allocate<char>(runtime, tasks * bytes_)) {}
  T* operator[](Index task) const { return reinterpret_cast<T*>(memory_ + task * bytes_); }

 private:
  static Index with_gap(Index bytes) {
    return kExactScratch || bytes == 0 ? bytes : bytes + min<Index>(4 * bytes + (8 << 10), 512 << 10);
  }

  Index bytes_;
  char* memory_;
};

// The largest, lane by lane, of what body(share, member) returns.
template <class F>
Ints team_maximum(const Team& team, const PerTask<std::int32_t>& results, F body) {
  team.run([&](Index part, Index member) { store(results[member], body(part, member)); });
  Ints top = load(results[team.first]);
  for (Index part = 1; part < team.size; ++part) top = max(top, load(results[team.first + part]));
  return top;
}

}  // namespace freqdg::FREQDG_ISA
