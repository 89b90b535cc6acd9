// In-place transforms of a line of vectors. The forward one leaves its output in the plan's order and the
// inverse starts from that order, so filtering never permutes data. Neither normalises.
// `spare` holds plan.spare elements.
#pragma once

#include "shared/codelets.h"

namespace freqdg::FREQDG_ISA {

// Of `count` lines, end to end.
void fft(const FftPlan& plan, Complex* line, Complex* spare, Index count = 1);
void inverse_fft(const FftPlan& plan, Complex* line, Complex* spare, Index count = 1);

// line = inverse_fft(fft(line) * mask)
void filter_line(const FftPlan& plan, Complex* line, const Complex* mask, Complex* spare);

// mask_grad += weight * fft(grad) * conj(fft(x)), destroying x; grad = inverse_fft(fft(grad) * conj(mask)).
// A null x skips the first part and a null mask the second.
void filter_line_backward(const FftPlan& plan, Complex* grad, Complex* x, const Complex* mask, Complex* mask_grad,
                          Floats weight, Complex* spare);

}  // namespace freqdg::FREQDG_ISA
