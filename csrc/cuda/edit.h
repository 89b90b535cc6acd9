// What the two augmentations do to one frequency, (k, w), of one image. api.h names the arguments.
#pragma once

#include "columns.h"
#include "shared/polar.h"

namespace freqdg::cuda {

struct Edit {
  FREQDG_INLINE bool is_low(const Planes& p, int k, int w) const {
    return k <= radius && min(w, p.width - w) <= radius;
  }

  // How many images after its own an image's partner lies.
  FREQDG_INLINE Index to_partner(const Planes& p, int image) const {
    const int batch = p.count / p.groups;
    return (partners[image] % batch + batch) % batch - image;
  }

  FREQDG_INLINE Complex mixed(const Planes& p, int image, int k, int w, Complex own, Complex other) const {
    if (!is_low(p, k, w)) return own;
    const Polar mine = polar(own);
    return mine.direction * (mine.amplitude + weight[image] * (polar(other).amplitude - mine.amplitude));
  }

  FREQDG_INLINE Complex noisy(const Planes& p, int image, int k, int w, Complex z) const {
    const int half = p.width / 2 + 1, opposite = k ? p.length - k : 0;
    const Index at = Index{image} * p.length * half + (w < half ? k * half + w : opposite * half + p.width - w);
    if (is_low(p, k, w)) {
      const Polar own = polar(z);
      return own.direction * (own.amplitude * factor[at] + shift[at] * rough_reciprocal(1.0f * p.length * p.width));
    }
    if (k == opposite) {
      if (w == 0 || 2 * w == p.width) return z;  // a real value has no phase to move
      z = z * (w < half ? 2.0f : 0.0f);  // the row is made real; at a phase of pi its two halves could turn apart
    }
    return z * rotation((factor[at] - 1) * phase(z) + (w < half ? shift[at] : -shift[at]));
  }

  const Index* partners;
  const float *weight, *factor, *shift;
  int radius;
};

}  // namespace freqdg::cuda
