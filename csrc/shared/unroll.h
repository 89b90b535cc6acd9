// Integer helpers, and loops whose index is a constant expression.
#pragma once

#include <utility>

#include "shared/types.h"

#ifdef __CUDACC__
#define FREQDG_INLINE __device__ __forceinline__
#define FREQDG_LAMBDA
#elif !defined(FREQDG_INLINE)
#define FREQDG_INLINE inline __attribute__((always_inline))
#define FREQDG_LAMBDA __attribute__((always_inline))
#endif

namespace freqdg::FREQDG_ISA {

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <int I>
struct Constant {
  static constexpr int value = I;
  constexpr operator int() const { return I; }
};
template <class F, int... I>
FREQDG_INLINE void unroll_over(F&& body, std::integer_sequence<int, I...>) {
  (body(Constant<I>{}), ...);
}
// body(0) ... body(N - 1), each index a constant expression.
template <int N, class F>
FREQDG_INLINE void unroll(F&& body) {
  unroll_over(body, std::make_integer_sequence<int, N>{});
}
// body(n), with 1 <= n <= N turned into a constant expression.
template <int N, class F>
FREQDG_INLINE void with_constant(Index n, F&& body) {
  unroll<N>([&](auto i) FREQDG_LAMBDA {
    if (n == N - i) body(Constant<N - i>{});
  });
}

}  // namespace freqdg::FREQDG_ISA
