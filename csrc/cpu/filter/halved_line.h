// The filter on a real line of even length L, as a complex one of half that: z[n] = x[2n] + i x[2n + 1]. That is how a
// line of real vectors lies in memory already, so nothing is copied, and the transforms cost half.
#pragma once

#include "fft/fft.h"

namespace freqdg::FREQDG_ISA {

// As filter_line and filter_line_backward, with the mask and its sums at the whole plan's positions of the frequencies
// up to L / 2. Spectra come out doubled, as from the height pass. A null mask or x skips its part.
template <bool Backward>
void filter_halved_line(const FftPlan& whole, const FftPlan& half, Complex* line, Complex* x, const Complex* mask,
                        Complex* sums, Floats weight, Complex* spare) {
  const Index length = half.length;
  fft(half, line, spare);
  if (x) fft(half, x, spare);
  for (Index k = 0; 2 * k <= length; ++k) {
    const Index at = half.position[k], other = half.position[mirror(k, length)];
    const Index low = whole.position[k], high = whole.position[length - k];
    const Complex root = broadcast(whole.roots + 2 * k);
    // The real line's frequencies k and L / 2 - k.
    const auto pair_of = [&](const Complex* z, Complex* to) FREQDG_LAMBDA {
      untangle(z[at], z[other], to, true);
      const Complex even = to[0], odd = to[1] * root;
      to[0] = even + odd, to[1] = conjugate(even - odd);
    };
    Complex own[2], theirs[2];
    pair_of(line, own);
    if (Backward && x) {
      pair_of(x, theirs);
      const auto add = [&](Complex& sum, Complex product)
                           FREQDG_LAMBDA { sum.re += product.re * weight, sum.im += product.im * weight; };
      add(sums[low], times_conjugate(own[0], theirs[0]));
      if (high != low) add(sums[high], times_conjugate(own[1], theirs[1]));
    }
    if (!mask) continue;
    const Complex a = Backward ? times_conjugate(own[0], mask[low]) : own[0] * mask[low];
    const Complex b = conjugate(Backward ? times_conjugate(own[1], mask[high]) : own[1] * mask[high]);
    tangle(a + b, times_conjugate(a - b, root), line[at], line[other]);
  }
  if (mask) inverse_fft(half, line, spare);
}

}  // namespace freqdg::FREQDG_ISA
