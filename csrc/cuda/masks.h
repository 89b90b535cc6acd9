// Between the user's mask, [groups, length, middle, width / 2 + 1, channels, 2], and the layout of a spectrum, which
// halves the length instead of the width.
#pragma once

#include "columns.h"

namespace freqdg::cuda {

// An entry of [any, middle, width, channels].
struct Frequency {
  FREQDG_INLINE static Frequency at(int index, const Planes& p, int width) {
    const int w = index / p.channels, m = w / width;
    return {m / p.middle, m % p.middle, w % width, index % p.channels};
  }
  FREQDG_INLINE Frequency opposite(const Planes& p) const {
    return {k ? p.length - k : 0, m ? p.middle - m : 0, w ? p.width - w : 0, c};
  }
  FREQDG_INLINE int index(const Planes& p, int width) const {
    return ((k * p.middle + m) * width + w) * p.channels + c;
  }
  FREQDG_INLINE bool is_on_an_edge(const Planes& p) const { return w == 0 || 2 * w == p.width; }

  int k, m, w, c;
};

// One thread writes one factor. The edges keep only what acts on a real signal.
struct Extend {
  Index blocks() const { return factors ? Index{planes.groups} * ceil_div(size(), kThreads) : 0; }
  Index shared_bytes() const { return 0; }
  constexpr int size() const { return planes.rows() * planes.row(); }

  FREQDG_INLINE void operator()(const Block& block, int index, char*) const {
    const int each = ceil_div(size(), kThreads), plane = index / each, at = index % each * kThreads + block.thread();
    if (at >= size()) return;
    const int half = planes.width / 2 + 1;
    const Complex* own = mask + Index{plane} * planes.length * planes.middle * half * planes.channels;
    const Frequency f = Frequency::at(at, planes, planes.width);
    const auto mirrored = [&]() FREQDG_LAMBDA { return conjugate(own[f.opposite(planes).index(planes, half)]); };
    Complex factor = f.w < half ? own[f.index(planes, half)] : mirrored();
    if (f.is_on_an_edge(planes)) factor = factor * 0.5f + mirrored() * 0.5f;
    factors[Index{plane} * size() + at] = backward ? conjugate(factor) : factor;
  }

  Planes planes;
  const Complex* mask;
  Complex* factors;
  bool backward;
};

// Adds up `pieces` spectra of one sample's size, in a fixed order. 2^shift threads share each entry's sum.
struct MaskGrad {
  Index blocks() const { return out ? planes.groups * ceil_div(size(), kThreads >> shift) : 0; }
  Index shared_bytes() const { return kThreads * sizeof(Complex); }
  constexpr int size() const { return planes.length * planes.middle * (planes.width / 2 + 1) * planes.channels; }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const int entries = kThreads >> shift, each = ceil_div(size(), entries), group = index / each;
    const int thread = block.thread(), at = index % each * entries + thread % entries;
    const Frequency f = Frequency::at(min(at, size() - 1), planes, planes.width / 2 + 1);
    const bool is_direct = f.k < planes.rows();
    const Index plane = Index{planes.rows()} * planes.row();
    const Complex* from = sums + group * plane + (is_direct ? f : f.opposite(planes)).index(planes, planes.width);
    Complex total{}, *totals = reinterpret_cast<Complex*>(shared);
    FREQDG_UNROLL(8)
    for (int piece = thread / entries; piece < pieces; piece += 1 << shift)
      total = total + from[piece * plane * planes.groups];
    totals[thread] = total;
    block.barrier();
    if (thread >= entries || at >= size()) return;
    for (int i = thread + entries; i < kThreads; i += entries) total = total + totals[i];
    // Every other column stands for its mirror image too.
    out[Index{group} * size() + at] = (is_direct ? total : conjugate(total)) * (f.is_on_an_edge(planes) ? 1.0f : 2.0f);
  }

  Planes planes;
  const Complex* sums;
  Complex* out;
  int pieces, shift;
};

}  // namespace freqdg::cuda
