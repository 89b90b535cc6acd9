// Eigenvectors of a small Hermitian matrix in float64: Householder reduction, then implicit QL.
// Complex matrices are two planes, so every inner loop is a plain multiply-add along a row.
#pragma once

#include "support/parallel.h"

namespace freqdg::FREQDG_ISA {

// An n x n matrix whose rows are padded with zeros to `stride`, whole vectors. `im` is null if it is real.
struct Planes {
  double *re, *im;
};

// Vectors are worked on a few columns at a time, so they are stored that way: one slab of n rows after another.
constexpr Index kSlab = 4 * kLanesOf<double>;
template <Index Slab>
constexpr Index in_slabs(Index n, Index row, Index column) {
  return (column / Slab * n + row) * Slab + column % Slab;
}

constexpr Index eigh_stride(Index n) { return round_up(n, kSlab) + kLanesOf<double>; }
constexpr Index kDeferredSweeps = 32;
constexpr Index eigh_workspace(Index n) { return (n + 8 + 2 * kDeferredSweeps) * eigh_stride(n); }

// `matrix` has trace at most 1 and is destroyed. Eigenvalues come out descending, eigenvectors as columns,
// in slabs of kSlab if they are real and half that if complex.
void eigh(const Team& team, Index n, Planes matrix, double* values, Planes vectors, double* workspace);

}  // namespace freqdg::FREQDG_ISA
