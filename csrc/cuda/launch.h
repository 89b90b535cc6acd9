#pragma once

#include <cstdint>

namespace freqdg::jacobi {

// Whether the module holds code for the device and n columns fit its shared memory. Call it before `launch`: it
// also lifts the kernel's shared-memory limit. Both make `device` current; the caller restores its own.
bool fits(int device, int n, int parts);

// One launch, a block per matrix, on `stream` of `device`. Neither allocates nor synchronises.
void launch(int device, std::uintptr_t stream, std::int64_t batch, int n, int parts, const double* gram,
            double* vectors, double* values);

}  // namespace freqdg::jacobi
