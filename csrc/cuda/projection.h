// The truncated SVD of thin matrices, [rows, n * parts], and its gradient: the solver, and products around it.
//
// A complex matrix is read as the real one that it is in memory, and a complex right-hand factor as its real embedding,
// with 2 x 2 blocks (re, im; -im, re). V is the right singular vectors, and K those of them that are kept.
#pragma once

#include "jacobi.h"
#include "product.h"

namespace freqdg::cuda {

struct Matrices {
  constexpr int width() const { return n * parts; }
  constexpr int kept() const { return rank * parts; }
  constexpr Index size() const { return Index{rows} * width(); }
  FREQDG_INLINE float vector(int index, int i, int j) const {
    const int odd = parts - 1;
    const double entry = (vectors + Index{index} * n * width())[(i >> odd) * width() + (j ^ (i & odd))];
    return static_cast<float>(entry) * ((i & odd) > (j & odd) ? -1 : 1);
  }
  // About 1 / sigma_1, as a normal float32.
  FREQDG_INLINE float scale(int index) const {
    return rough_reciprocal(static_cast<float>(fmin(fmax(values[Index{index} * n], 1e-37), 1e37)));
  }

  int batch, rows, n, parts, rank;
  double *vectors, *values;
};

// out = left^T right, [width, width]. For the Gram matrix T is double, where float32's squares fit without a scale.
template <class T>
struct Cross {
  using Tiles = Product<T, 1, 64>;
  Index blocks() const { return out ? m.batch * Tiles::tiles(m.width(), m.width()) : 0; }
  Index shared_bytes() const { return sizeof(typename Tiles::Panels); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const int width = m.width(), tiles = Tiles::tiles(width, width), matrix = index / tiles;
    const float *a = left + matrix * m.size(), *b = right + matrix * m.size();
    Tiles::template run<false, false>(
        block, shared, index % tiles, width, width, m.rows,
        [&](int i, int row) FREQDG_LAMBDA { return a[row * width + i]; },
        [&](int j, int row) FREQDG_LAMBDA { return b[row * width + j]; },
        [&](int i, int j, T sum) FREQDG_LAMBDA { out[(Index{matrix} * width + i) * width + j] = sum; });
  }

  Matrices m;
  const float *left, *right;
  T* out;
};

// One block solves one matrix.
template <int Parts, int Slots>
struct Solve {
  Index blocks() const { return m.batch; }
  Index shared_bytes() const { return solver_bytes(m.n, Parts); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const Index size = Index{m.n} * m.n * Parts;
    Solver<Parts, Slots>(block, m.n, gram + index * size * Parts, m.vectors + index * size,
                         m.values + Index{index} * m.n, reinterpret_cast<double*>(shared))
        .run();
  }

  Matrices m;
  const double* gram;
};

// out = x V on V's first `columns`, or with `Back` x V^H from that many. Both have rows of the full width.
template <bool Back>
struct Rotate {
  Index blocks() const { return x && out ? m.batch * Deep::tiles(m.rows, Back ? m.width() : columns) : 0; }
  Index shared_bytes() const { return sizeof(Deep::Panels); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const int width = m.width(), across = Back ? width : columns, tiles = Deep::tiles(m.rows, across),
              matrix = index / tiles;
    const float *from = x + matrix * m.size(), scale = is_scaled ? m.scale(matrix) : 1;
    float* to = out + matrix * m.size();
    Deep::run<true, Back>(
        block, shared, index % tiles, m.rows, across, Back ? columns : width,
        [&](int row, int k) FREQDG_LAMBDA { return from[row * width + k] * scale; },
        [&](int j, int k) FREQDG_LAMBDA { return Back ? m.vector(matrix, j, k) : m.vector(matrix, k, j); },
        [&](int row, int j, float sum) FREQDG_LAMBDA { to[row * width + j] = sum; });
  }

  Matrices m;
  const float* x;
  float* out;
  int columns;
  bool is_scaled;
};

// In the basis V, the gradient is dX V = (G V on the kept columns) + (X V) S. S is (X V)^H (G V) plus its adjoint,
// over the gaps, where one index is kept and the other dropped. One thread computes an entry of S from `cross`.
struct Gaps {
  Index blocks() const { return out ? m.batch * ceil_div(m.width() * m.width(), kThreads) : 0; }
  Index shared_bytes() const { return 0; }

  FREQDG_INLINE void operator()(const Block& block, int index, char*) const {
    const int width = m.width(), each = ceil_div(width * width, kThreads), matrix = index / each;
    const int at = index % each * kThreads + block.thread(), i = at / width, j = at % width;
    if (i >= width) return;
    const float *own = cross + Index{matrix} * width * width, scale = m.scale(matrix);
    const auto eigenvalue = [&](int column) FREQDG_LAMBDA {
      const double value = m.values[Index{matrix} * m.n + column / m.parts] * scale;
      return value * value;
    };
    float sum = own[at] + own[j * width + i];
    if (m.parts == 2) sum += (own[(i ^ 1) * width + (j ^ 1)] + own[(j ^ 1) * width + (i ^ 1)]) * ((i ^ j) & 1 ? -1 : 1);
    const double larger = eigenvalue(min(i, j)), gap = larger - eigenvalue(max(i, j));
    const float inverse = rough_reciprocal(static_cast<float>(fmax(gap, tie * larger + noise * eigenvalue(0))));
    const bool crosses = (i < m.kept()) != (j < m.kept()) && gap > 0;
    out[Index{matrix} * width * width + at] = crosses ? sum * (static_cast<float>(gap) * inverse * inverse) : 0;
  }

  Matrices m;
  const float* cross;
  float* out;
  double tie, noise;
};

// dX V, in place of G V.
struct Turn {
  Index blocks() const { return gv ? m.batch * Deep::tiles(m.rows, m.width()) : 0; }
  Index shared_bytes() const { return sizeof(Deep::Panels); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const int width = m.width(), tiles = Deep::tiles(m.rows, width), matrix = index / tiles;
    const float *from = xv + matrix * m.size(), *own = s + Index{matrix} * width * width;
    float* to = gv + matrix * m.size();
    Deep::run<true, false>(
        block, shared, index % tiles, m.rows, width, width,
        [&](int row, int i) FREQDG_LAMBDA { return from[row * width + i]; },
        [&](int j, int i) FREQDG_LAMBDA { return own[i * width + j]; },
        [&](int row, int j, float sum)
            FREQDG_LAMBDA { to[row * width + j] = j < m.kept() ? to[row * width + j] + sum : sum; });
  }

  Matrices m;
  const float *xv, *s;
  float* gv;
};

}  // namespace freqdg::cuda
