#include "fft/fft.h"

namespace freqdg::FREQDG_ISA {
namespace {

template <int R, bool Inverse>
__attribute__((noinline)) void codelet_pass(const FftStage& stage, Complex* line, Index length) {
  const Index span = stage.span;
  for (Complex* block = line; block < line + length; block += R * span) {
    Complex x[R];
    gather(x, block, span);
    Inverse ? inverse_dft(x) : dft(x);
    scatter(x, block, span);
    for (Index j = 1; j < span; ++j) {
      Complex y[R];
      gather(y, block + j, span);
      butterfly<Inverse>(y, stage.twiddles + 2 * (R - 1) * j);
      scatter(y, block + j, span);
    }
  }
}

// dft_odd for a prime known only at run time: quadratic in the prime.
template <bool Inverse>
void prime_butterfly(const FftStage& stage, Complex* x, Complex* spare) {
  const Index n = stage.radix, span = stage.span;
  const Complex first = x[0];
  for (Index j = 1; 2 * j < n; ++j) {
    spare[j] = x[j * span] + x[(n - j) * span];
    spare[n - j] = x[j * span] - x[(n - j) * span];
    x[0] = x[0] + spare[j];
  }
  for (Index k = 1; 2 * k < n; ++k) {
    Complex real = first, imaginary{};
    for (Index j = 1, power = k; 2 * j < n; ++j, power = power + k < n ? power + k : power + k - n) {
      real = real + spare[j] * stage.roots[2 * power];
      imaginary = imaginary + spare[n - j] * stage.roots[2 * power + 1];
    }
    x[(Inverse ? n - k : k) * span] = real - times_minus_i(imaginary);
    x[(Inverse ? k : n - k) * span] = real + times_minus_i(imaginary);
  }
}

template <bool Inverse>
void rader_butterfly(const FftStage& stage, Complex* x, Complex* spare) {
  const auto oriented = [](Complex z) FREQDG_LAMBDA { return Inverse ? swapped(z) : z; };
  const FftPlan& plan = *stage.convolution;
  const Index count = stage.radix - 1, span = stage.span;
  const Complex first = oriented(x[0]);
  for (Index q = 0; q < count; ++q) spare[q] = oriented(x[stage.powers[q] * span]);
  clear(spare + count, plan.length - count);
  fft(plan, spare, nullptr);
  x[0] = oriented(first + spare[0]);
  for (Index i = 0; i < plan.length; ++i) spare[i] = spare[i] * broadcast(stage.kernel + 2 * i);
  spare[0] = spare[0] + first;
  inverse_fft(plan, spare, nullptr);
  for (Index q = 0; q < count; ++q) x[stage.powers[count - q] * span] = oriented(spare[q]);
}

template <bool Inverse>
void prime_pass(const FftStage& stage, Complex* line, Index length, Complex* spare) {
  const auto transform = stage.convolution ? rader_butterfly<Inverse> : prime_butterfly<Inverse>;
  for (Complex* block = line; block < line + length; block += stage.radix * stage.span) {
    for (Index j = 0; j < stage.span; ++j) {
      if (!Inverse) transform(stage, block + j, spare);
      for (Index k = 1; j > 0 && k < stage.radix; ++k) {
        const Complex twiddle = broadcast(stage.twiddles + 2 * ((stage.radix - 1) * j + k - 1));
        Complex& x = block[j + k * stage.span];
        x = Inverse ? times_conjugate(x, twiddle) : x * twiddle;
      }
      if (Inverse) transform(stage, block + j, spare);
    }
  }
}

template <bool Inverse>
void pass(const FftStage& stage, Complex* line, Index length, Complex* spare) {
  if (stage.radix == 11) return codelet_pass<11, Inverse>(stage, line, length);
  if (stage.radix == 13) return codelet_pass<13, Inverse>(stage, line, length);
  if (!with_codelet(stage.radix, [&](auto radix) { codelet_pass<radix, Inverse>(stage, line, length); })) {
    prime_pass<Inverse>(stage, line, length, spare);
  }
}

// The last forward pass, the mask and the first inverse pass, without leaving the registers.
template <int R>
__attribute__((noinline)) void filter_pass(Complex* line, const Complex* mask, Index length) {
  for (Index i = 0; i < length; i += R) {
    Complex x[R];
    gather(x, line + i, 1);
    dft(x);
    unroll<R>([&](auto k) FREQDG_LAMBDA { x[k] = x[k] * mask[i + k]; });
    inverse_dft(x);
    scatter(x, line + i, 1);
  }
}

template <int R>
__attribute__((noinline)) void gradient_pass(Complex* grad, const Complex* spectrum, const Complex* mask,
                                             Complex* mask_grad, Floats weight, Index length) {
  for (Index i = 0; i < length; i += R) {
    Complex g[R];
    gather(g, grad + i, 1);
    dft(g);
    if (spectrum) {
      unroll<R>([&](auto k) FREQDG_LAMBDA {
        const Complex product = times_conjugate(g[k], spectrum[i + k]);
        mask_grad[i + k].re += product.re * weight;
        mask_grad[i + k].im += product.im * weight;
      });
    }
    if (mask) {
      unroll<R>([&](auto k) FREQDG_LAMBDA { g[k] = times_conjugate(g[k], mask[i + k]); });
      inverse_dft(g);
      scatter(g, grad + i, 1);
    }
  }
}

// Runs every stage but the last through forward(stage, offset, length), then last(...), then inverse(...) in
// reverse. A piece too long for the first-level cache is finished depth first, one sub-block at a time.
template <class Forward, class Last, class Inverse>
void sweep(const FftStage* stage, const FftStage* final, Index offset, Index length, Forward& forward, Last& last,
           Inverse& inverse) {
  constexpr Index kCachedLength = 16384 / sizeof(Complex);
  if (stage == final) return last(*stage, offset, length);
  forward(*stage, offset, length);
  const Index piece = length > kCachedLength ? stage->span : length;
  for (Index start = offset; start < offset + length; start += piece) {
    sweep(stage + 1, final, start, piece, forward, last, inverse);
  }
  inverse(*stage, offset, length);
}

template <class Forward, class Last, class Inverse>
void sweep(const FftPlan& plan, Forward forward, Last last, Inverse inverse) {
  sweep(plan.stages, plan.stages + plan.stage_count - 1, 0, plan.length, forward, last, inverse);
}

}  // namespace

void fft(const FftPlan& plan, Complex* line, Complex* spare, Index count) {
  for (Index i = 0; i < plan.stage_count; ++i) pass<false>(plan.stages[i], line, count * plan.length, spare);
}

void inverse_fft(const FftPlan& plan, Complex* line, Complex* spare, Index count) {
  for (Index i = plan.stage_count; i-- > 0;) pass<true>(plan.stages[i], line, count * plan.length, spare);
}

void filter_line(const FftPlan& plan, Complex* line, const Complex* mask, Complex* spare) {
  sweep(
      plan, [&](const FftStage& stage, Index at, Index n) { pass<false>(stage, line + at, n, spare); },
      [&](const FftStage& stage, Index at, Index n) {
        with_codelet(stage.radix, [&](auto radix) { filter_pass<radix>(line + at, mask + at, n); });
      },
      [&](const FftStage& stage, Index at, Index n) { pass<true>(stage, line + at, n, spare); });
}

void filter_line_backward(const FftPlan& plan, Complex* grad, Complex* x, const Complex* mask, Complex* mask_grad,
                          Floats weight, Complex* spare) {
  sweep(
      plan,
      [&](const FftStage& stage, Index at, Index n) {
        if (x) pass<false>(stage, x + at, n, spare);
        pass<false>(stage, grad + at, n, spare);
      },
      [&](const FftStage& stage, Index at, Index n) {
        if (x) pass<false>(stage, x + at, n, spare);
        with_codelet(stage.radix, [&](auto radix) {
          gradient_pass<radix>(grad + at, x ? x + at : nullptr, mask ? mask + at : nullptr,
                               x ? mask_grad + at : nullptr, weight, n);
        });
      },
      [&](const FftStage& stage, Index at, Index n) {
        if (mask) pass<true>(stage, grad + at, n, spare);
      });
}

}  // namespace freqdg::FREQDG_ISA
