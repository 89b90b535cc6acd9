// Runs the CUDA solver's own source on host threads, one for each CUDA thread.
//
//   host_jacobi N PARTS THREADS ORDERED < gram > vectors and values
//
// With ORDERED = 0 the block's barrier still waits but orders no memory, which ThreadSanitizer must report.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <thread>
#include <vector>

#include "jacobi.h"

namespace {

using namespace freqdg::jacobi;

class Barrier {
 public:
  explicit Barrier(int count) : count_(count) {}

  void wait(bool ordered) {
    const auto order = ordered ? std::memory_order_acq_rel : std::memory_order_relaxed;
    const long goal = (arrived_.fetch_add(1, order) / count_ + 1) * count_;
    while (arrived_.load(std::memory_order_relaxed) < goal) std::this_thread::yield();
    if (ordered) arrived_.load(std::memory_order_acquire);
  }

 private:
  const int count_;
  std::atomic<long> arrived_{0};
};

struct Shared {
  Shared(int threads, bool ordered) : threads(threads), ordered(ordered), block(threads), slots(threads) {
    for (int i = 0; i < threads / kTeam; ++i) teams.emplace_back(kTeam);
  }
  const int threads;
  const bool ordered;
  Barrier block;
  std::deque<Barrier> teams;
  std::vector<std::atomic<double>> slots;
};

struct HostBlock {
  Shared& shared;
  const int index;

  int thread() const { return index; }
  int threads() const { return shared.threads; }
  void barrier() const { shared.block.wait(shared.ordered); }

  bool any(bool value) const {
    shared.slots[index].store(value, std::memory_order_relaxed);
    barrier();
    for (const auto& slot : shared.slots) value |= slot.load(std::memory_order_relaxed) != 0;
    barrier();
    return value;
  }

  // Combines in the order of the shuffle butterfly, so that sums round as they do on a GPU.
  template <class T, class F>
  T reduce(T value, F combine) const {
    Barrier& team = shared.teams[index / kTeam];
    shared.slots[index].store(value, std::memory_order_relaxed);
    team.wait(true);
    T values[kTeam];
    for (int i = 0; i < kTeam; ++i)
      values[i] = static_cast<T>(shared.slots[index / kTeam * kTeam + i].load(std::memory_order_relaxed));
    team.wait(true);
    for (int step = kTeam / 2; step > 0; step /= 2) {
      for (int i = 0; i < step; ++i) values[i] = combine(values[i], values[i + step]);
    }
    return values[0];
  }
  template <class T>
  T team_sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }
  template <class T>
  T team_max(T value) const {
    return reduce(value, [](T a, T b) { return std::max(a, b); });
  }
};

}  // namespace

int main(int, char** argv) {
  const int n = std::atoi(argv[1]), parts = std::atoi(argv[2]);
  const int threads = std::min(std::atoi(argv[3]), block_threads(n));
  std::vector<double> gram(n * n * parts * parts);
  while (std::fread(gram.data(), sizeof(double), gram.size(), stdin) == gram.size()) {
    std::vector<double> out(n * n * parts + n, NAN), memory((shared_bytes(n, parts) + 7) / 8, NAN);
    Shared shared(threads, std::atoi(argv[4]) != 0);
    std::vector<std::thread> pool;
    for (int index = 0; index < threads; ++index) {
      pool.emplace_back([&, index] {
        HostBlock block{shared, index};
        with_variant(n, parts, [&](auto variant) {
          using V = decltype(variant);
          Solver<V::kParts, V::kSlots, HostBlock>(block, n, gram.data(), out.data(), &out[n * n * parts], memory.data())
              .run();
        });
      });
    }
    for (std::thread& thread : pool) thread.join();
    std::fwrite(out.data(), sizeof(double), out.size(), stdout);
  }
}
