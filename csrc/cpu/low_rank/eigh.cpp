#include "low_rank/eigh.h"

namespace freqdg::FREQDG_ISA {
namespace {

constexpr Index kWidth = kLanesOf<double>;
constexpr double kNegligible = 1e-20;  // beside a trace of 1; also keeps every square far from underflow

// Fewer columns than this are not worth sharing out, nor a basis worth rotating in slabs.
constexpr Index kWideEnough = 64;
constexpr Index kMostSums = kDeferredSweeps / 2;  // they borrow the rotations' memory

// Turns row k into the v of a reflector I - tau v v^H: zero up to column k, and 1 at k + 1. Returns the entry that it
// leaves beside the diagonal.
template <bool IsComplex>
double make_reflector(Index n, Index k, Planes v, double& tau_re, double& tau_im) {
  const Index start = (k + 1) / kWidth * kWidth;
  for (Index j = start; j <= k; ++j) {
    v.re[j] = 0;
    if (IsComplex) v.im[j] = 0;
  }
  Doubles squares{};
  for (Index j = start; j < n; j += kWidth) {
    squares += load(v.re + j) * load(v.re + j);
    if (IsComplex) squares += load(v.im + j) * load(v.im + j);
  }
  const double norm = __builtin_sqrt(sum(squares));
  tau_re = tau_im = 0;
  if (norm <= kNegligible) return 0;

  // Column k is the conjugate of row k.
  const double alpha_re = v.re[k + 1], alpha_im = IsComplex ? -v.im[k + 1] : 0;
  const double beta = -__builtin_copysign(norm, alpha_re);
  tau_re = (beta - alpha_re) / beta, tau_im = -alpha_im / beta;
  const double size = (alpha_re - beta) * (alpha_re - beta) + alpha_im * alpha_im;
  const double sr = (alpha_re - beta) / size, si = -alpha_im / size;
  for (Index j = start; j < n; j += kWidth) {
    const Doubles re = load(v.re + j), im = IsComplex ? -load(v.im + j) : Doubles{};
    store(v.re + j, re * sr - im * si);
    if (IsComplex) store(v.im + j, re * si + im * sr);
  }
  v.re[k + 1] = 1;
  if (IsComplex) v.im[k + 1] = 0;
  return beta;
}

// On some columns of `Rows` rows from i on: A -= v w^H + w v^H, and then, if there is a next reflector u, p += A u.
template <bool IsComplex, int Rows, bool HasNext>
FREQDG_INLINE void update_rows(Planes a, Index stride, Index i, Range columns, Planes v, Planes w, Planes u, Planes p) {
  for (Index j = columns.begin; j < columns.end; j += kWidth) {
    const Doubles xr = load(v.re + j), yr = load(w.re + j);
    const Doubles xi = IsComplex ? load(v.im + j) : Doubles{}, yi = IsComplex ? load(w.im + j) : Doubles{};
    Doubles pr = HasNext ? load(p.re + j) : Doubles{}, pi = HasNext && IsComplex ? load(p.im + j) : Doubles{};
    unroll<Rows>([&](auto r) FREQDG_LAMBDA {
      const Index row = i + r, at = row * stride + j;
      Doubles re = load(a.re + at) - yr * v.re[row] - xr * w.re[row];
      if constexpr (IsComplex) {
        re = re - yi * v.im[row] - xi * w.im[row];
        const Doubles im = load(a.im + at) - yr * v.im[row] + yi * v.re[row] - xr * w.im[row] + xi * w.re[row];
        if (HasNext) pr += im * u.im[row], pi = pi + re * u.im[row] - im * u.re[row];
        store(a.im + at, im);
      }
      if (HasNext) pr += re * u.re[row];
      store(a.re + at, re);
    });
    if (HasNext) store(p.re + j, pr);
    if (HasNext && IsComplex) store(p.im + j, pi);
  }
}

// Reduces the matrix to a real tridiagonal one (diagonal, off). Row k is left holding reflector k's v. One pass over
// the matrix applies a reflector and multiplies the next one by the result. `w` starts as zeros.
template <bool IsComplex>
void tridiagonalise(const Team& team, Index n, Planes a, double* diagonal, double* off, Planes tau, Planes w,
                    Planes p) {
  const Index stride = eigh_stride(n);
  Planes v = w;
  for (Index k = 0; k < n; ++k) {
    const Planes u{a.re + k * stride, IsComplex ? a.im + k * stride : nullptr};
    update_rows<IsComplex, 1, false>(a, stride, k, {k / kWidth * kWidth, n}, v, w, u, p);
    diagonal[k] = u.re[k];
    off[k] = make_reflector<IsComplex>(n, k, u, tau.re[k], tau.im[k]);
    // Each member takes some rows, and has a sum of its own for them.
    const Index start = (k + 1) / kWidth * kWidth, count = n - k - 1;
    const Team some{team.runtime, team.first, min(max<Index>(count / kWideEnough, 1), min(team.size, kMostSums))};
    some.run([&](Index part, Index) {
      constexpr int kRows = IsComplex ? 2 : 4;
      const Planes own{p.re + 4 * part * stride, p.im + 4 * part * stride};
      clear(own.re + start, stride - start), clear(own.im + start, stride - start);
      const Range rows = share(count, some.size, part);
      Index i = k + 1 + rows.begin;
      for (; i + kRows <= k + 1 + rows.end; i += kRows)
        update_rows<IsComplex, kRows, true>(a, stride, i, {start, n}, v, w, u, own);
      for (; i <= k + rows.end; ++i) update_rows<IsComplex, 1, true>(a, stride, i, {start, n}, v, w, u, own);
    });
    for (Index part = 1; part < some.size; ++part) {
      for (Index j = start; j < n; ++j) p.re[j] += p.re[4 * part * stride + j], p.im[j] += p.im[4 * part * stride + j];
    }

    // w = tau A v - (|tau|^2 v^H A v / 2) v
    v = u;
    const double tr = tau.re[k], ti = tau.im[k];
    Doubles quadratic{};
    for (Index j = start; j < n; j += kWidth) {
      quadratic += load(v.re + j) * load(p.re + j);
      if (IsComplex) quadratic += load(v.im + j) * load(p.im + j);
    }
    const double shift = 0.5 * (tr * tr + ti * ti) * sum(quadratic);
    for (Index j = start; j < n; j += kWidth) {
      const Doubles re = load(p.re + j), im = load(p.im + j);
      store(w.re + j, re * tr - im * ti - load(v.re + j) * shift);
      if (IsComplex) store(w.im + j, re * ti + im * tr - load(v.im + j) * shift);
    }
  }
}

// Rotations of neighbouring rows of the basis, applied at once: that hides behind the chain that finds the next one.
struct Rotations {
  void start(Index, Index) const {}
  FREQDG_INLINE void add(Index i, double c, double s) const {
    for (double* upper = basis + i * kSlab; upper < basis + n * n + i * kSlab; upper += n * kSlab) {
      unroll<kSlab / kWidth>([&](auto v) FREQDG_LAMBDA {
        const Doubles x = load(upper + v * kWidth), y = load(upper + kSlab + v * kWidth);
        store(upper + kSlab + v * kWidth, x * s + y * c);
        store(upper + v * kWidth, x * c - y * s);
      });
    }
  }
  void finish() const {}

  Index n;
  double* basis;
};

// The same for a large basis: several sweeps at a time, on slabs of columns that stay in cache.
class DeferredRotations {
 public:
  DeferredRotations(const Team& team, Index n, double* basis, double* angles)
      : team_(team), n_(n), basis_(basis), angles_(angles) {}

  // A sweep, which adds the rotations from high - 1 down to low.
  void start(Index low, Index high) {
    if (count_ == kDeferredSweeps) finish();
    current_ = angles_ + 2 * n_ * count_;
    sweeps_[count_++] = {low, high};
  }
  FREQDG_INLINE void add(Index i, double c, double s) const { current_[2 * i] = c, current_[2 * i + 1] = s; }
  void finish() {
    team_.run([&](Index part, Index) {
      const Range slabs = share(ceil_div(n_, kSlab), team_.size, part);
      for (Index i = slabs.begin; i < slabs.end; ++i) rotate(basis_ + i * n_ * kSlab);
    });
    count_ = 0;
  }

 private:
  void rotate(double* slab) const {
    constexpr int kVectors = kSlab / kWidth;
    for (Index sweep = 0; sweep < count_; ++sweep) {
      const double* angles = angles_ + 2 * n_ * sweep;
      double* lower = slab + sweeps_[sweep].end * kSlab;
      Doubles y[kVectors];
      unroll<kVectors>([&](auto v) FREQDG_LAMBDA { y[v] = load(lower + v * kWidth); });
      for (Index i = sweeps_[sweep].end - 1; i >= sweeps_[sweep].begin; --i, lower -= kSlab) {
        const double c = angles[2 * i], s = angles[2 * i + 1];
        unroll<kVectors>([&](auto v) FREQDG_LAMBDA {
          const Doubles x = load(lower - kSlab + v * kWidth);
          store(lower + v * kWidth, x * s + y[v] * c);
          y[v] = x * c - y[v] * s;
        });
      }
      unroll<kVectors>([&](auto v) FREQDG_LAMBDA { store(lower + v * kWidth, y[v]); });
    }
  }

  const Team& team_;
  const Index n_;
  double *const basis_, *const angles_, *current_ = nullptr;
  Range sweeps_[kDeferredSweeps];
  Index count_ = 0;
};

// Diagonalises the tridiagonal matrix with Wilkinson shifts, rotating the rows of the basis along.
template <class R>
void diagonalise(Index n, double* d, double* e, R rotations) {
  constexpr int kMostIterations = 60;
  for (Index low = 0; low < n; ++low) {
    for (int iteration = 0; iteration < kMostIterations; ++iteration) {
      Index high = low;
      while (high + 1 < n && __builtin_fabs(e[high]) >
                                 kNegligible + 0x1p-53 * (__builtin_fabs(d[high]) + __builtin_fabs(d[high + 1]))) {
        ++high;
      }
      if (high == low) break;
      const double ratio = (d[low + 1] - d[low]) / (2 * e[low]);
      const double shift = d[low] - e[low] / (ratio + __builtin_copysign(__builtin_sqrt(ratio * ratio + 1), ratio));
      // Each rotation waits for the one before. The next squared length is therefore built from the division alone,
      // and the slower root runs beside it.
      double g = d[high] - shift, s = 1, c = 1, s_squared = 1, moved = 0;
      rotations.start(low, high);
      for (Index i = high - 1; i >= low; --i) {
        double f = s * e[i], square = s_squared * (e[i] * e[i]) + g * g;
        const double b = c * e[i], below = d[i + 1] - moved;
        double r = e[i + 1] = __builtin_sqrt(square);
        if (__builtin_expect(square < 1e-100, 0)) f = 0, g = r = square = 1;  // no turn, long before f * f underflows
        const double reciprocal = 1 / square, inverse = r * reciprocal, u = (d[i] - below) * f + 2 * g * b;
        s = f * inverse, c = g * inverse, s_squared = (f * f) * reciprocal;
        moved = (f * u) * reciprocal;
        d[i + 1] = below + moved;
        g = (g * u) * reciprocal - b;
        rotations.add(i, c, s);
      }
      d[low] -= moved;
      e[low] = g;
      e[high] = 0;
    }
  }
  rotations.finish();
}

// v = H_0 H_1 ... v, on one slab.
template <bool IsComplex, int Vectors>
void reflect(Index n, Planes reflectors, Planes tau, Planes v, Index slab) {
  const Index stride = eigh_stride(n);
  for (Index k = n - 2; k >= 0; --k) {
    const double *ur = reflectors.re + k * stride, *ui = IsComplex ? reflectors.im + k * stride : nullptr;
    Doubles rr[Vectors] = {}, ii[Vectors] = {}, ri[Vectors] = {}, ir[Vectors] = {};
    for (Index i = k + 1; i < n; ++i) {
      unroll<Vectors>([&](auto j) FREQDG_LAMBDA {
        const Index at = ((slab * n + i) * Vectors + j) * kWidth;
        const Doubles re = load(v.re + at);
        rr[j] += re * ur[i];
        if (IsComplex) {
          const Doubles im = load(v.im + at);
          ii[j] += im * ui[i], ri[j] += im * ur[i], ir[j] += re * ui[i];
        }
      });
    }
    Doubles tr[Vectors], ti[Vectors];
    unroll<Vectors>([&](auto j) FREQDG_LAMBDA {
      const Doubles re = rr[j] + ii[j], im = ri[j] - ir[j];
      tr[j] = re * tau.re[k] - im * tau.im[k];
      ti[j] = re * tau.im[k] + im * tau.re[k];
    });
    for (Index i = k + 1; i < n; ++i) {
      const double pr = ur[i], pi = IsComplex ? ui[i] : 0;
      unroll<Vectors>([&](auto j) FREQDG_LAMBDA {
        const Index at = ((slab * n + i) * Vectors + j) * kWidth;
        Doubles re = load(v.re + at) - tr[j] * pr;
        if (IsComplex) {
          re += ti[j] * pi;
          store(v.im + at, load(v.im + at) - ti[j] * pr - tr[j] * pi);
        }
        store(v.re + at, re);
      });
    }
  }
}

template <bool IsComplex>
void solve(const Team& team, Index n, Planes matrix, double* values, Planes vectors, double* workspace) {
  const Index stride = eigh_stride(n);
  constexpr Index kOwnSlab = IsComplex ? kSlab / 2 : kSlab;
  const auto row = [&](Index i) { return workspace + (n + i) * stride; };
  double *basis = workspace, *diagonal = row(0), *off = row(1);
  const Planes tau{row(2), row(3)};
  clear(row(4), 2 * stride);
  tridiagonalise<IsComplex>(team, n, matrix, diagonal, off, tau, {row(4), row(5)}, {row(6), row(7)});

  clear(basis, n * stride);
  for (Index i = 0; i < n; ++i) basis[in_slabs<kSlab>(n, i, i)] = 1;
  n <= kWideEnough ? diagonalise(n, diagonal, off, Rotations{n, basis})
                   : diagonalise(n, diagonal, off, DeferredRotations(team, n, basis, row(8)));

  clear(vectors.re, n * stride);
  if (IsComplex) clear(vectors.im, n * stride);
  for (Index i = 0; i < n; ++i) {
    Index place = 0;
    for (Index j = 0; j < n; ++j) place += j < i ? diagonal[j] >= diagonal[i] : diagonal[j] > diagonal[i];
    values[place] = diagonal[i];
    for (Index j = 0; j < n; ++j) vectors.re[in_slabs<kOwnSlab>(n, j, place)] = basis[in_slabs<kSlab>(n, i, j)];
  }
  const Team some{team.runtime, team.first, n < kWideEnough ? 1 : team.size};
  some.run([&](Index part, Index) {
    const Range slabs = share(ceil_div(n, kOwnSlab), some.size, part);
    for (Index i = slabs.begin; i < slabs.end; ++i) reflect<IsComplex, kOwnSlab / kWidth>(n, matrix, tau, vectors, i);
  });
}

}  // namespace

void eigh(const Team& team, Index n, Planes matrix, double* values, Planes vectors, double* workspace) {
  (matrix.im ? solve<true> : solve<false>)(team, n, matrix, values, vectors, workspace);
}

}  // namespace freqdg::FREQDG_ISA
