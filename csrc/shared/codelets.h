// Small discrete Fourier transforms held in registers. Each lane is a separate transform, so nothing shuffles.
#pragma once

#include "lanes.h"  // each build has its own: a vector on the CPU, and one float in CUDA

namespace freqdg::FREQDG_ISA {

struct alignas(max(2 * sizeof(float), alignof(Floats))) Complex {
  Floats re, im;
};

FREQDG_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
FREQDG_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
FREQDG_INLINE Complex operator*(Complex a, float s) { return {a.re * s, a.im * s}; }
FREQDG_INLINE Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
FREQDG_INLINE Complex times_conjugate(Complex a, Complex b) {
  return {a.re * b.re + a.im * b.im, a.im * b.re - a.re * b.im};
}
FREQDG_INLINE Complex conjugate(Complex a) { return {a.re, -a.im}; }
FREQDG_INLINE Complex swapped(Complex a) { return {a.im, a.re}; }
FREQDG_INLINE Complex times_minus_i(Complex a) { return {a.im, -a.re}; }

// cos(2 pi k / n) by its series, at compile time.
constexpr float cosine(int k, int n) {
  const double x = 2 * 3.14159265358979323846 * ((k % n + n) % n) / n;
  double term = 1, total = 1;
  for (int i = 2; i < 60; i += 2) total += term *= -x * x / (i * (i - 1));
  return static_cast<float>(total);
}
constexpr float sine(int k, int n) { return cosine(4 * k - n, 4 * n); }

// a exp(-2 pi i K / N)
template <int K, int N>
FREQDG_INLINE Complex rotated(Complex a) {
  if constexpr (K == 0) {
    return a;
  } else if constexpr (4 * K == N) {
    return times_minus_i(a);
  } else {
    constexpr float c = cosine(K, N), s = sine(K, N);
    return {a.re * c + a.im * s, a.im * c - a.re * s};
  }
}

template <int N>
FREQDG_INLINE void dft(Complex (&x)[N]);

// Sums and differences of mirrored inputs give two outputs for the price of one.
template <int N>
FREQDG_INLINE void dft_odd(Complex (&x)[N]) {
  constexpr int kHalf = N / 2;
  const Complex first = x[0];
  Complex even[kHalf], odd[kHalf];
  unroll<kHalf>([&](auto j) FREQDG_LAMBDA {
    even[j] = x[j + 1] + x[N - 1 - j];
    odd[j] = x[j + 1] - x[N - 1 - j];
    x[0] = x[0] + even[j];
  });
  unroll<kHalf>([&](auto k) FREQDG_LAMBDA {
    Complex real = first, imaginary;
    unroll<kHalf>([&](auto j) FREQDG_LAMBDA {
      constexpr float c = cosine((j + 1) * (k + 1), N), s = sine((j + 1) * (k + 1), N);
      real = real + even[j] * c;
      if constexpr (j == 0) {
        imaginary = odd[j] * s;
      } else {
        imaginary = imaginary + odd[j] * s;
      }
    });
    x[k + 1] = real + times_minus_i(imaginary);
    x[N - 1 - k] = real - times_minus_i(imaginary);
  });
}

// A transforms of length B after B of length A: Good-Thomas, without twiddles, when B is odd; else Cooley-Tukey.
template <int A, int B>
FREQDG_INLINE void dft_composite(Complex (&x)[A * B]) {
  constexpr int kN = A * B;
  constexpr bool kCoprime = B % 2 == 1;
  Complex rows[A][B];
  unroll<B>([&](auto b) FREQDG_LAMBDA {
    Complex column[A];
    unroll<A>([&](auto a) FREQDG_LAMBDA { column[a] = x[kCoprime ? (a * B + b * A) % kN : a * B + b]; });
    dft(column);
    unroll<A>([&](auto a) FREQDG_LAMBDA { rows[a][b] = rotated<(kCoprime ? 0 : a * b), kN>(column[a]); });
  });
  unroll<A>([&](auto a) FREQDG_LAMBDA {
    dft(rows[a]);
    unroll<B>([&](auto b) FREQDG_LAMBDA { x[a + A * b] = rows[a][kCoprime ? (a + A * b) % B : b]; });
  });
}

template <int N>
FREQDG_INLINE void dft(Complex (&x)[N]) {
  if constexpr (N == 1) {
    return;
  } else if constexpr (N == 2) {
    const Complex total = x[0] + x[1];
    x[1] = x[0] - x[1];
    x[0] = total;
  } else if constexpr (N % 2 == 1) {
    dft_odd(x);
  } else if constexpr (N % 4 == 0 && N > 4) {
    dft_composite<4, N / 4>(x);
  } else {
    dft_composite<2, N / 2>(x);
  }
}

// The inverse, unnormalised: swapping real and imaginary parts conjugates a transform.
template <int N>
FREQDG_INLINE void inverse_dft(Complex (&x)[N]) {
  unroll<N>([&](auto i) FREQDG_LAMBDA { x[i] = swapped(x[i]); });
  dft(x);
  unroll<N>([&](auto i) FREQDG_LAMBDA { x[i] = swapped(x[i]); });
}

// body(radix as a constant); false if the radix has no codelet, or is too wide.
template <Index Widest = kWidestCodelet, class F>
FREQDG_INLINE bool with_codelet(Index radix, F&& body) {
#define FREQDG_CASE(R)                              \
  case R:                                           \
    if constexpr (R <= Widest) body(Constant<R>{}); \
    return R <= Widest;
  switch (radix) {
    FREQDG_RADICES(FREQDG_CASE)
    default: return false;
  }
}

template <int R>
FREQDG_INLINE void gather(Complex (&x)[R], const Complex* from, Index span) {
  unroll<R>([&](auto k) FREQDG_LAMBDA { x[k] = {from[k * span].re, from[k * span].im}; });
}
template <int R>
FREQDG_INLINE void scatter(const Complex (&x)[R], Complex* to, Index span) {
  unroll<R>([&](auto k) FREQDG_LAMBDA {
    to[k * span].re = x[k].re;
    to[k * span].im = x[k].im;
  });
}
FREQDG_INLINE Complex broadcast(const float* pair) { return {splat(pair[0]), splat(pair[1])}; }

// A transform followed by its twiddles, or the inverse of the two.
template <bool Inverse, int R>
FREQDG_INLINE void butterfly(Complex (&x)[R], const float* twiddles) {
  if constexpr (Inverse) {
    unroll<R - 1>([&](auto k) FREQDG_LAMBDA { x[k + 1] = times_conjugate(x[k + 1], broadcast(twiddles + 2 * k)); });
    inverse_dft(x);
  } else {
    dft(x);
    unroll<R - 1>([&](auto k) FREQDG_LAMBDA { x[k + 1] = x[k + 1] * broadcast(twiddles + 2 * k); });
  }
}

// Frequency -k.
FREQDG_INLINE Index mirror(Index k, Index n) { return k == 0 ? 0 : n - k; }

// Two real sequences, a and b, are transformed as the complex a + ib and then untangled:
// 2A[k] = Z[k] + conj Z[-k] and 2B[k] = -i (Z[k] - conj Z[-k]).
FREQDG_INLINE void untangle(Complex z, Complex mirrored, Complex* to, bool both) {
  to[0].re = z.re + mirrored.re;
  to[0].im = z.im - mirrored.im;
  if (!both) return;
  to[1].re = z.im + mirrored.im;
  to[1].im = mirrored.re - z.re;
}
FREQDG_INLINE void tangle(Complex a, Complex b, Complex& z, Complex& mirrored) {
  mirrored.re = a.re + b.im;
  mirrored.im = b.re - a.im;
  z.re = a.re - b.im;
  z.im = b.re + a.im;
}

}  // namespace freqdg::FREQDG_ISA
