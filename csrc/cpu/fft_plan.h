#pragma once

#include <memory>

#include "api.h"

namespace freqdg {

// The plan for one length, from a per-thread cache (no lock that a fork could leave held).
std::shared_ptr<const FftPlan> fft_plan(Index length);

}  // namespace freqdg
