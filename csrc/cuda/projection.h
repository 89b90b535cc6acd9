// The truncated SVD of one thin matrix, [rows, n * parts], and its gradient, each by one block.
//
// A complex matrix is read as the real one that it is in memory, and a complex right-hand factor as its real embedding,
// with 2 x 2 blocks (re, im; -im, re).
#pragma once

#include "jacobi.h"
#include "product.h"

namespace freqdg::cuda {

struct Matrices {
  FREQDG_INLINE int width() const { return n * parts; }
  FREQDG_INLINE float vector(int index, int i, int j) const {
    const double* own = vectors + Index{index} * n * width();
    if (parts == 1) return static_cast<float>(own[i * n + j]);
    return static_cast<float>(own[i / 2 * 2 * n + (j ^ i % 2)]) * (i % 2 > j % 2 ? -1 : 1);
  }
  // About 1 / sigma_1, as a normal float32.
  FREQDG_INLINE float scale(int index) const {
    return rough_reciprocal(static_cast<float>(fmin(fmax(values[Index{index} * n], 1e-37), 1e37)));
  }

  int batch, rows, n, parts, rank;
  double *vectors, *values;
};

// Without `x` it is the solver alone, on Gram matrices that are given.
template <int Parts, int Slots>
struct Project {
  Index blocks() const { return m.batch; }
  Index shared_bytes() const { return max<Index>(solver_bytes(m.n, Parts), sizeof(Panels<double>)); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const int width = m.n * Parts, kept = m.rank * Parts;
    double* own_gram = gram + Index{index} * width * width;
    const Index offset = Index{index} * m.rows * width;
    if (x) {  // float32's squares fit float64, so there is no scale
      const auto column = [&](int j, int row) FREQDG_LAMBDA { return x[offset + row * width + j]; };
      whole_product<double, false, false>(block, shared, width, width, m.rows, column, column,
                                          [&](int i, int j, double sum)
                                              FREQDG_LAMBDA { own_gram[i * width + j] = sum; });
    }
    Solver<Parts, Slots>(block, m.n, own_gram, m.vectors + Index{index} * m.n * width, m.values + Index{index} * m.n,
                         reinterpret_cast<double*>(shared))
        .run();
    if (!x) return;
    block.barrier();
    float* xk = narrowed + Index{index} * m.rows * kept;
    whole_product<float, true, false>(
        block, shared, m.rows, kept, width, [&](int row, int i) FREQDG_LAMBDA { return x[offset + row * width + i]; },
        [&](int j, int i) FREQDG_LAMBDA { return m.vector(index, i, j); },
        [&](int row, int j, float sum) FREQDG_LAMBDA { xk[row * kept + j] = sum; });
    whole_product<float, true, true>(
        block, shared, m.rows, width, kept, [&](int row, int j) FREQDG_LAMBDA { return xk[row * kept + j]; },
        [&](int i, int j) FREQDG_LAMBDA { return m.vector(index, i, j); },
        [&](int row, int i, float sum) FREQDG_LAMBDA { out[offset + row * width + i] = sum; });
  }

  Matrices m;
  double* gram;
  const float* x;
  float *narrowed, *out;  // the first is scratch, [batch, rows, rank * parts]
};

// In the basis V of the singular vectors, dX V = (G V on the kept columns) + (X V) S. S is (X V)^H (G V) plus its
// adjoint, over the gaps, where one index is kept and the other dropped. The gradient replaces `grad`.
struct ProjectBackward {
  static Index scratch_size(const Matrices& m) { return 2 * Index{m.rows + m.n * m.parts} * m.n * m.parts; }
  Index blocks() const { return grad ? m.batch : 0; }
  Index shared_bytes() const { return sizeof(Panels<float>); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const int width = m.width(), kept = m.rank * m.parts, size = m.rows * width;
    const float *own = x + Index{index} * size, scale = m.scale(index);
    float *g = grad + Index{index} * size, *xv = scratch + 2 * Index{index} * (size + width * width), *gv = xv + size;
    float *cross = gv + size, *turn = cross + width * width;
    whole_product<float, true, false>(
        block, shared, 2 * m.rows, width, width,
        [&](int row, int i)
            FREQDG_LAMBDA { return row < m.rows ? own[row * width + i] * scale : g[(row - m.rows) * width + i]; },
        [&](int j, int i) FREQDG_LAMBDA { return m.vector(index, i, j); },
        [&](int row, int j, float sum) FREQDG_LAMBDA { xv[row * width + j] = sum; });
    whole_product<float, false, false>(
        block, shared, width, width, m.rows, [&](int i, int row) FREQDG_LAMBDA { return xv[row * width + i]; },
        [&](int j, int row) FREQDG_LAMBDA { return gv[row * width + j]; },
        [&](int i, int j, float sum) FREQDG_LAMBDA { cross[i * width + j] = sum; });

    const auto eigenvalue = [&](int i) FREQDG_LAMBDA {
      const double value = m.values[Index{index} * m.n + i / m.parts] * scale;
      return value * value;
    };
    for (int at = block.thread(); at < width * width; at += kThreads) {
      const int i = at / width, j = at % width;
      float sum = cross[at] + cross[j * width + i];
      if (m.parts == 2)
        sum += (cross[(i ^ 1) * width + (j ^ 1)] + cross[(j ^ 1) * width + (i ^ 1)]) * ((i ^ j) & 1 ? -1 : 1);
      const double larger = eigenvalue(min(i, j)), gap = larger - eigenvalue(max(i, j));
      const float inverse = rough_reciprocal(static_cast<float>(fmax(gap, tie * larger + noise * eigenvalue(0))));
      turn[at] = (i < kept) != (j < kept) && gap > 0 ? sum * (static_cast<float>(gap) * inverse * inverse) : 0;
    }
    block.barrier();

    whole_product<float, true, false>(
        block, shared, m.rows, width, width, [&](int row, int i) FREQDG_LAMBDA { return xv[row * width + i]; },
        [&](int j, int i) FREQDG_LAMBDA { return turn[i * width + j]; },
        [&](int row, int j, float sum)
            FREQDG_LAMBDA { gv[row * width + j] = j < kept ? gv[row * width + j] + sum : sum; });
    whole_product<float, true, true>(
        block, shared, m.rows, width, width, [&](int row, int j) FREQDG_LAMBDA { return gv[row * width + j]; },
        [&](int i, int j) FREQDG_LAMBDA { return m.vector(index, i, j); },
        [&](int row, int i, float sum) FREQDG_LAMBDA { g[row * width + i] = sum; });
  }

  Matrices m;
  const float* x;
  float *grad, *scratch;
  double tie, noise;
};

}  // namespace freqdg::cuda
