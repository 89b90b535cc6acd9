#include "fft/plan.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

namespace freqdg {
namespace {

#define FREQDG_ITEM(radix) radix,
constexpr Index kCodelets[] = {FREQDG_RADICES(FREQDG_ITEM)};

struct Factoring {
  Index cost = 0;
  std::vector<Index> radices;
};

// The fewest passes; among those the most even radices, which spill the fewest registers.
const Factoring& best_factoring(Index length, Index widest, std::map<Index, Factoring>& known) {
  auto [entry, fresh] = known.try_emplace(length);
  Factoring& best = entry->second;
  if (!fresh) return best;
  for (Index radix : kCodelets) {
    if (radix == 1 || radix > widest || length % radix != 0) continue;
    Factoring candidate = best_factoring(length / radix, widest, known);
    candidate.cost += 100 + radix;
    candidate.radices.push_back(radix);
    if (best.radices.empty() || candidate.cost < best.cost) best = candidate;
  }
  return best;
}

std::vector<Index> radices_of(Index length, Index widest) {
  std::vector<Index> radices;
  Index smooth = 1;
  for (Index prime = 2; length > 1; ++prime) {
    for (; length % prime == 0; length /= prime) {
      if (prime <= 7) {
        smooth *= prime;
      } else {
        radices.push_back(prime);
      }
    }
  }
  std::map<Index, Factoring> known;
  const std::vector<Index>& rest = best_factoring(smooth, widest, known).radices;
  radices.insert(radices.end(), rest.begin(), rest.end());
  if (rest.empty()) radices.push_back(1);
  return radices;
}

void append_root(std::vector<float>& table, Index power, Index order) {
  const double angle = -2 * M_PI * static_cast<double>(power) / static_cast<double>(order);
  table.push_back(static_cast<float>(std::cos(angle)));
  table.push_back(static_cast<float>(std::sin(angle)));
}

class OwnedPlan : public FftPlan {
 public:
  OwnedPlan(Index n, Index widest) : FftPlan{n, 0, 1, nullptr, nullptr, nullptr} {
    Index span = n;
    for (Index radix : radices_of(n, widest)) {
      span /= radix;
      std::vector<float>& table = tables_.emplace_back();
      for (Index j = 0; j < radix; ++j) append_root(table, j, radix);
      for (Index j = 0; j < span; ++j) {
        for (Index k = 1; k < radix; ++k) append_root(table, j * k, span * radix);
      }
      stages_.push_back({radix, span, table.data() + 2 * radix, table.data()});
      spare = std::max(spare, radix);
    }
    for (Index k = 0; k < n; ++k) {
      Index rest = k, index = 0;
      for (const FftStage& stage : stages_) {
        index += rest % stage.radix * stage.span;
        rest /= stage.radix;
      }
      position_.push_back(index);
      append_root(roots_, k, n);
    }
    stage_count = static_cast<Index>(stages_.size());
    stages = stages_.data();
    position = position_.data();
    roots = roots_.data();
  }

 private:
  std::vector<std::vector<float>> tables_;
  std::vector<FftStage> stages_;
  std::vector<Index> position_;
  std::vector<float> roots_;
};

}  // namespace

std::shared_ptr<const FftPlan> fft_plan(Index length, Index widest) {
  constexpr std::size_t kCachedPlans = 64;
  thread_local std::map<std::pair<Index, Index>, std::shared_ptr<const FftPlan>> cache;
  if (auto found = cache.find({length, widest}); found != cache.end()) return found->second;
  if (cache.size() >= kCachedPlans) cache.clear();
  return cache.emplace(std::pair{length, widest}, std::make_shared<OwnedPlan>(length, widest)).first->second;
}

}  // namespace freqdg
