#include "shared/plan.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <deque>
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

}  // namespace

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

namespace {

void append_root(std::vector<float>& table, Index power, Index order) {
  const double angle = -2 * M_PI * static_cast<double>(power) / static_cast<double>(order);
  table.push_back(static_cast<float>(std::cos(angle)));
  table.push_back(static_cast<float>(std::sin(angle)));
}

using Signal = std::vector<std::complex<double>>;

bool is_smooth(Index length) {
  for (Index prime : {2, 3, 5, 7}) {
    while (length % prime == 0) length /= prime;
  }
  return length == 1;
}

// For a smooth length, in float64.
Signal transformed(const Signal& x) {
  const Index n = x.size();
  if (n == 1) return x;
  Index radix = 2;
  while (n % radix != 0) ++radix;
  Signal result(n), part(n / radix);
  for (Index r = 0; r < radix; ++r) {
    for (Index j = 0; j < n / radix; ++j) part[j] = x[j * radix + r];
    part = transformed(part);
    for (Index k = 0; k < n; ++k) result[k] += part[k % (n / radix)] * std::polar(1.0, -2 * M_PI * (r * k % n) / n);
  }
  return result;
}

// Below these, the direct sum is quicker. A convolution whose length is not smooth is padded to twice that.
bool takes_rader(Index prime) { return prime >= 47 || (prime >= 17 && is_smooth(prime - 1)); }

class Rader {
 public:
  explicit Rader(Index prime) {
    const Index count = prime - 1;
    for (Index generator = 2; static_cast<Index>(powers.size()) != prime; ++generator) {
      for (powers = {1, generator}; powers.back() != 1;) powers.push_back(powers.back() * generator % prime);
    }
    Index length = is_smooth(count) ? count : 2 * count;
    while (!is_smooth(length)) length += 4;
    convolution = fft_plan(length, kWidestCodelet);
    Signal roots(length);
    for (Index q = 0; q < count; ++q) {
      roots[q] = std::polar(1.0 / length, -2 * M_PI * powers[count - q] / prime);
      if (q > 0) roots[length - count + q] = roots[q];
    }
    roots = transformed(roots);
    kernel.resize(2 * length);
    for (Index k = 0; k < length; ++k) {
      kernel[2 * convolution->position[k]] = static_cast<float>(roots[k].real());
      kernel[2 * convolution->position[k] + 1] = static_cast<float>(roots[k].imag());
    }
  }

  std::shared_ptr<const FftPlan> convolution;
  std::vector<float> kernel;
  std::vector<Index> powers;
};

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
      stages_.push_back({radix, span, table.data() + 2 * radix, table.data(), nullptr, nullptr, nullptr});
      spare = std::max(spare, radix);
      if (!takes_rader(radix)) continue;
      const Rader& rader = raders_.emplace_back(radix);
      stages_.back().convolution = rader.convolution.get();
      stages_.back().kernel = rader.kernel.data();
      stages_.back().powers = rader.powers.data();
      spare = std::max(spare, rader.convolution->length);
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
  std::deque<Rader> raders_;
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
