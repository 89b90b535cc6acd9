// Amplitudes and phases of vectors of complex numbers, to a few units in the last place.
#pragma once

#include "shared/codelets.h"

namespace freqdg::FREQDG_ISA {

constexpr float kPi = 3.14159265358979323846f;

struct Polar {
  Floats amplitude;
  Complex direction;  // 1 where the squared amplitude is zero or subnormal
};

FREQDG_INLINE Polar polar(Complex z) {
  const Floats square = z.re * z.re + z.im * z.im;
  const Ints absent = square < 0x1p-126f;
  const Floats inverse = absent ? Floats{} : rsqrt(square);
  return {square * inverse, {absent ? splat(1.0f) : z.re * inverse, z.im * inverse}};
}

template <int N>
FREQDG_INLINE Floats polynomial(Floats x, const float (&coefficients)[N]) {
  Floats total = splat(coefficients[N - 1]);
  unroll<N - 1>([&](auto i) FREQDG_LAMBDA { total = total * x + coefficients[N - 2 - i]; });
  return total;
}

// atan2(z.im, z.re), from a minimax fit of the arctangent on [0, 1].
FREQDG_INLINE Floats phase(Complex z) {
  constexpr float kFit[] = {0.999999336f,  -0.333298608f,  0.199465655f,  -0.139086286f,
                            0.0964219405f, -0.0559122743f, 0.0218629173f, -0.00405455501f};
  const Floats x = abs(z.re), y = abs(z.im), ratio = min(x, y) / max(max(x, y), splat(0x1p-126f));
  Floats angle = ratio * polynomial(ratio * ratio, kFit);
  angle = x < y ? kPi / 2 - angle : angle;
  angle = z.re < 0 ? kPi - angle : angle;
  return z.im < 0 ? -angle : angle;
}

// exp(i angle), as the square of exp(i angle / 2) on [-pi / 2, pi / 2].
FREQDG_INLINE Complex rotation(Floats angle) {
  constexpr float kSine[] = {1, -1.0f / 6, 1.0f / 120, -1.0f / 5040, 1.0f / 362880, -1.0f / 39916800};
  constexpr float kCosine[] = {1, -0.5f, 1.0f / 24, -1.0f / 720, 1.0f / 40320, -1.0f / 3628800, 1.0f / 479001600};
  const Floats turns = (angle * (0.5f / kPi) + 0x1.8p23f) - 0x1.8p23f;  // rounded to a whole number
  const Floats x = angle * 0.5f - turns * kPi;
  const Floats sine = x * polynomial(x * x, kSine), cosine = polynomial(x * x, kCosine);
  return {cosine * cosine - sine * sine, 2 * sine * cosine};
}

}  // namespace freqdg::FREQDG_ISA
