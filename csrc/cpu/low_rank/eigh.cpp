#include "low_rank/eigh.h"

namespace freqdg::FREQDG_ISA {
namespace {

constexpr Index kWidth = kLanesOf<double>;
constexpr double kNegligible = 1e-20;  // beside a trace of 1; also keeps every square far from underflow

// Reduces the matrix to a real tridiagonal one (diagonal, off) by reflectors I - tau v v^H.
// Row k is left holding reflector k's v, which is zero up to column k and 1 at k + 1.
template <bool IsComplex>
void tridiagonalise(Index n, Planes a, double* diagonal, double* off, Planes tau, Planes w) {
  const Index stride = eigh_stride(n);
  for (Index k = 0; k < n; ++k) {
    double *vr = a.re + k * stride, *vi = IsComplex ? a.im + k * stride : nullptr;
    const Index start = (k + 1) / kWidth * kWidth;
    diagonal[k] = vr[k];
    for (Index j = start; j <= k; ++j) {
      vr[j] = 0;
      if (IsComplex) vi[j] = 0;
    }
    Doubles squares{};
    for (Index j = start; j < n; j += kWidth) {
      squares += load(vr + j) * load(vr + j);
      if (IsComplex) squares += load(vi + j) * load(vi + j);
    }
    const double norm = __builtin_sqrt(sum(squares));
    off[k] = tau.re[k] = tau.im[k] = 0;
    if (norm <= kNegligible) continue;

    // Column k is the conjugate of row k.
    const double alpha_re = vr[k + 1], alpha_im = IsComplex ? -vi[k + 1] : 0;
    const double beta = off[k] = -__builtin_copysign(norm, alpha_re);
    const double tr = tau.re[k] = (beta - alpha_re) / beta, ti = tau.im[k] = -alpha_im / beta;
    const double size = (alpha_re - beta) * (alpha_re - beta) + alpha_im * alpha_im;
    const double sr = (alpha_re - beta) / size, si = -alpha_im / size;
    for (Index j = start; j < n; j += kWidth) {
      const Doubles re = load(vr + j), im = IsComplex ? -load(vi + j) : Doubles{};
      store(vr + j, re * sr - im * si);
      if (IsComplex) store(vi + j, re * si + im * sr);
    }
    vr[k + 1] = 1;
    if (IsComplex) vi[k + 1] = 0;

    // w = tau A v - (|tau|^2 v^H A v / 2) v, then A -= v w^H + w v^H.
    Doubles quadratic{};
    for (Index j = start; j < n; j += kWidth) {
      Doubles rr{}, ii{}, ri{}, ir{};
      for (Index i = k + 1; i < n; ++i) {
        const Doubles re = load(a.re + i * stride + j);
        rr += re * vr[i];
        if (IsComplex) {
          const Doubles im = load(a.im + i * stride + j);
          ii += im * vi[i], ri += re * vi[i], ir += im * vr[i];
        }
      }
      const Doubles re = rr + ii, im = ri - ir;
      quadratic += load(vr + j) * re;
      if (IsComplex) quadratic += load(vi + j) * im;
      store(w.re + j, re * tr - im * ti);
      store(w.im + j, re * ti + im * tr);
    }
    const double shift = 0.5 * (tr * tr + ti * ti) * sum(quadratic);
    for (Index j = start; j < n; j += kWidth) {
      store(w.re + j, load(w.re + j) - load(vr + j) * shift);
      if (IsComplex) store(w.im + j, load(w.im + j) - load(vi + j) * shift);
    }
    for (Index i = k + 1; i < n; ++i) {
      const double pr = vr[i], pi = IsComplex ? vi[i] : 0, qr = w.re[i], qi = w.im[i];
      for (Index j = start; j < n; j += kWidth) {
        const Doubles xr = load(vr + j), yr = load(w.re + j);
        Doubles re = load(a.re + i * stride + j) - yr * pr - xr * qr;
        if (IsComplex) {
          const Doubles xi = load(vi + j), yi = load(w.im + j);
          re = re - yi * pi - xi * qi;
          store(a.im + i * stride + j, load(a.im + i * stride + j) - yr * pi + yi * pr - xr * qi + xi * qr);
        }
        store(a.re + i * stride + j, re);
      }
    }
  }
}

// Diagonalises the tridiagonal matrix with Wilkinson shifts, rotating the rows of `basis` along.
void diagonalise(Index n, double* d, double* e, double* basis) {
  constexpr int kMostIterations = 60;
  const Index stride = eigh_stride(n);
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
        double *upper = basis + i * stride, *lower = upper + stride;
        for (Index j = 0; j < n; j += kWidth) {
          const Doubles x = load(upper + j), y = load(lower + j);
          store(lower + j, x * s + y * c);
          store(upper + j, x * c - y * s);
        }
      }
      d[low] -= moved;
      e[low] = g;
      e[high] = 0;
    }
  }
}

// v = H_0 H_1 ... v, on a slab of columns narrow enough to stay in the first-level cache.
template <bool IsComplex, int Vectors>
void reflect(Index n, Planes reflectors, Planes tau, Planes v, Index column) {
  const Index stride = eigh_stride(n);
  for (Index k = n - 2; k >= 0; --k) {
    const double *ur = reflectors.re + k * stride, *ui = IsComplex ? reflectors.im + k * stride : nullptr;
    Doubles rr[Vectors] = {}, ii[Vectors] = {}, ri[Vectors] = {}, ir[Vectors] = {};
    for (Index i = k + 1; i < n; ++i) {
      unroll<Vectors>([&](auto j) FREQDG_LAMBDA {
        const Index at = i * stride + column + j * kWidth;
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
        const Index at = i * stride + column + j * kWidth;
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
void solve(Index n, Planes matrix, double* values, Planes vectors, double* workspace) {
  const Index stride = eigh_stride(n);
  const auto row = [&](Index i) { return workspace + (n + i) * stride; };
  double *basis = workspace, *diagonal = row(0), *off = row(1);
  const Planes tau{row(2), row(3)};
  tridiagonalise<IsComplex>(n, matrix, diagonal, off, tau, {row(4), row(5)});

  clear(basis, n * stride);
  for (Index i = 0; i < n; ++i) basis[i * stride + i] = 1;
  diagonalise(n, diagonal, off, basis);

  clear(vectors.re, n * stride);
  if (IsComplex) clear(vectors.im, n * stride);
  for (Index i = 0; i < n; ++i) {
    Index place = 0;
    for (Index j = 0; j < n; ++j) place += j < i ? diagonal[j] >= diagonal[i] : diagonal[j] > diagonal[i];
    values[place] = diagonal[i];
    for (Index j = 0; j < n; ++j) vectors.re[j * stride + place] = basis[i * stride + j];
  }
  // The stride's spare vector lets the last slab overhang.
  for (Index column = 0; column < n; column += 2 * kWidth) reflect<IsComplex, 2>(n, matrix, tau, vectors, column);
}

}  // namespace

void eigh(Index n, Planes matrix, double* values, Planes vectors, double* workspace) {
  (matrix.im ? solve<true> : solve<false>)(n, matrix, values, vectors, workspace);
}

}  // namespace freqdg::FREQDG_ISA
