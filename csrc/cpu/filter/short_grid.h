// The height's transform for the usual small grids, which go from load to untangle without touching memory.
#pragma once

#include "shared/codelets.h"

namespace freqdg::FREQDG_ISA {

// How a strip (see height_pass.h) lies in the user's array, in elements, and how far ahead the one to prefetch does.
struct StripStrides {
  Index row, column, ahead;
};

// A strip crosses more rows than the hardware prefetcher follows, so each one fetches for a later strip.
template <class T>
FREQDG_INLINE void prefetch_columns(const T* row, Index column_stride) {
  __builtin_prefetch(row);
  __builtin_prefetch(row + column_stride);
}

// For one whole strip. Both are null for a height that has no codelet.
template <class T>
struct ShortGrid {
  explicit ShortGrid(Index height);

  // Returns the largest magnitudes that it read.
  Ints (*forward)(const T* from, StripStrides strides, float scale, Complex* spectrum, Index width) = nullptr;
  void (*inverse)(const Complex* spectrum, Index width, float scale, T* to, StripStrides strides) = nullptr;
};

}  // namespace freqdg::FREQDG_ISA
