#include "filter/short_grid.h"

#include "support/convert.h"

namespace freqdg::FREQDG_ISA {
namespace {

template <int H, class T>
Ints short_forward(const T* from, StripStrides strides, float scale, Complex* spectrum, Index width) {
  Complex z[H];
  Ints top{};
  unroll<H>([&](auto h) FREQDG_LAMBDA {
    prefetch_columns(from + strides.ahead, strides.column);
    const Floats a = read(from), b = read(from + strides.column);
    top = max(top, larger_magnitude((Ints)abs(a), b));
    z[h] = {a * scale, b * scale};
    from += strides.row;
  });
  dft(z);
  unroll<H / 2 + 1>([&](auto k) FREQDG_LAMBDA { untangle(z[k], z[(H - k) % H], spectrum + k * width, true); });
  return top;
}

template <int H, class T>
void short_inverse(const Complex* spectrum, Index width, float scale, T* to, StripStrides strides) {
  Complex z[H];
  unroll<H / 2 + 1>([&](auto k) FREQDG_LAMBDA {
    const Complex* from = spectrum + k * width;
    tangle(from[0], from[1], z[k], z[(H - k) % H]);
  });
  inverse_dft(z);
  unroll<H>([&](auto h) FREQDG_LAMBDA {
    prefetch_columns(to + strides.ahead, strides.column);
    write(to, z[h].re * scale);
    write(to + strides.column, z[h].im * scale);
    to += strides.row;
  });
}

constexpr int kHeights[] = {4, 7, 8, 10, 12, 14, 16};

}  // namespace

template <class T>
ShortGrid<T>::ShortGrid(Index height) {
  unroll<sizeof kHeights / sizeof(int)>([&](auto i) {
    if (height == kHeights[i]) forward = short_forward<kHeights[i], T>, inverse = short_inverse<kHeights[i], T>;
  });
}

template struct ShortGrid<float>;
template struct ShortGrid<BFloat16>;
template struct ShortGrid<Float16>;

}  // namespace freqdg::FREQDG_ISA
