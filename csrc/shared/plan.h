#pragma once

#include <memory>

#include "shared/types.h"

namespace freqdg {

// The plan for one length, on codelets no wider than `widest`, which is 7 or more. It comes from a per-thread cache
// (no lock that a fork could leave held).
std::shared_ptr<const FftPlan> fft_plan(Index length, Index widest);

}  // namespace freqdg
