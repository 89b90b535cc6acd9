#pragma once

#include <memory>
#include <vector>

#include "shared/types.h"

namespace freqdg {

// Primes above 7, and then codelets no wider than `widest`, or 1 if none is needed.
std::vector<Index> radices_of(Index length, Index widest);

// The plan for one length, on codelets no wider than `widest`, which is 7 or more. It comes from a per-thread cache
// (no lock that a fork could leave held).
std::shared_ptr<const FftPlan> fft_plan(Index length, Index widest);

}  // namespace freqdg
