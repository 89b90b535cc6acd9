// Division by a number that a launch knows, in two or three instructions where the GPU would take twenty.
#pragma once

#include "lanes.h"

namespace freqdg::cuda {

// For dividends from 0 to 2^31 - 1.
struct Divisor {
  constexpr Divisor(Index divisor = 1) : value(static_cast<int>(divisor)) {
    while (Index{1} << bits < divisor) ++bits;
    multiplier = static_cast<Word>((std::uint64_t{1} << (31 + bits)) / max<Index>(divisor, 1) + 1);
  }
  FREQDG_INLINE int quotient(int dividend) const {
    return static_cast<Word>(std::uint64_t{2 * static_cast<Word>(dividend)} * multiplier >> 32) >> bits;
  }
  FREQDG_INLINE int rest(int dividend) const { return dividend - quotient(dividend) * value; }

  int value, bits = 0;
  Word multiplier = 0;
};

}  // namespace freqdg::cuda
