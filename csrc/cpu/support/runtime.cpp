#include <algorithm>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

#include "api.h"
#include "shared/plan.h"

namespace freqdg {
namespace {

constexpr std::align_val_t kAlignment{64};

struct Block {
  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<void, Free> memory;
  Index bytes = 0;
};

// Each calling thread keeps its blocks for the next call: fresh pages cost more than the kernels that fill them.
thread_local std::vector<Block> blocks;
thread_local std::vector<std::shared_ptr<const FftPlan>> plans_in_use;

Index most_kept_bytes(Index threads) { return kExactScratch ? 0 : std::max<Index>(64, 8 * threads) << 20; }

}  // namespace

Runtime::Runtime(ParallelFor parallel_for, Index threads) : threads(threads), parallel_for_(parallel_for) {}

Runtime::~Runtime() {
  plans_in_use.clear();
  Index total = 0;
  for (const Block& block : blocks) total += block.bytes;
  if (total > most_kept_bytes(threads)) blocks.clear();
}

void* Runtime::allocate(Index bytes) {
  if (used_ == blocks.size()) blocks.emplace_back();
  Block& block = blocks[used_++];
  if (block.bytes < bytes || !block.memory) {
    block = Block{};
    block.memory.reset(::operator new(static_cast<std::size_t>(bytes), kAlignment));
    block.bytes = bytes;
  }
  return block.memory.get();
}

const FftPlan& Runtime::plan(Index length, Index widest) {
  return *plans_in_use.emplace_back(fft_plan(length, widest));
}

void Runtime::run(Index tasks, Body body, void* context) const {
  if (tasks == 1 || threads == 1) {
    body(0, tasks, context);
  } else if (parallel_for_(0, tasks, 1, body, context) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
}

}  // namespace freqdg
