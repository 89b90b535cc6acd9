// The filter on planes, in three passes, and the two augmentations, which differ only in the middle one.
//
// Neighbouring columns are the two parts of one complex column. `Down` transforms those along the height, into
// [planes, height, pairs]. `Across` untangles rows k and -k into one line, transforms it along the width, edits it, and
// goes back the same way, in place. `Up` undoes `Down`. A spectrum is divided by the plane's size on its way in, so it
// never exceeds its signal.
#pragma once

#include "shared/polar.h"
#include "tile.h"

namespace freqdg::cuda {

// How the user's planes lie, and how the height passes cut them: into tiles of 2^shift complex columns.
struct Planes {
  Planes() = default;
  Planes(Dtype dtype, Index batch, Index groups, Index height, Index width, Index stride)
      : dtype(dtype),
        radices(Radices::of(height)),
        groups(groups),
        height(height),
        width(width),
        pairs(ceil_div(width, 2)),
        shift(tile_shift(height, 4096, min<Index>(pairs, 32))),
        tiles(ceil_div(pairs, 1 << shift)),
        count(batch * groups),
        stride(stride) {}

  Index spectra() const { return count * height * pairs; }
  FREQDG_INLINE Index offset(int plane) const {
    return plane / groups * stride + Index{plane % groups} * height * width;
  }

  Dtype dtype;
  Radices radices;
  int groups, height, width, pairs, shift, tiles;
  Index count, stride;  // the stride is between samples
};

// One block transforms one tile of `first`, or of `second`, whose spectra follow the first's.
struct Down {
  Index blocks() const { return first ? (second ? 2 : 1) * planes.count * planes.tiles : 0; }
  Index shared_bytes() const { return Tile::bytes(planes.height, planes.shift); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const Tile tile(block, planes.radices, planes.shift, shared);
    const int plane = index / planes.tiles, start = index % planes.tiles << planes.shift, width = planes.width;
    const bool is_first = plane < planes.count;
    const float scale = 0.5f / planes.height;  // untangling doubles
    with_type(planes.dtype, [&](auto type) FREQDG_LAMBDA {
      const auto* from = static_cast<const decltype(type)*>(is_first ? first : second) +
                         planes.offset(is_first ? plane : plane - static_cast<int>(planes.count));
      tile.for_each(planes.height, planes.shift, [&](int h, int line) FREQDG_LAMBDA {
        const int w = 2 * (start + line);
        const float re = w < width ? static_cast<float>(from[h * width + w]) : 0;
        const float im = w + 1 < width ? static_cast<float>(from[h * width + w + 1]) : 0;
        tile.at(h, line) = {re * scale, im * scale};
      });
    });
    tile.transform<false>(planes.shift);
    Complex* to = spectra + Index{plane} * planes.height * planes.pairs + start;
    tile.for_each(planes.height, planes.shift, [&](int k, int line) FREQDG_LAMBDA {
      if (start + line < planes.pairs) to[k * planes.pairs + line] = tile.at_frequency(k, line);
    });
  }

  Planes planes;
  const void *first, *second;
  Complex* spectra;
};

struct Up {
  Index blocks() const { return out ? planes.count * planes.tiles : 0; }
  Index shared_bytes() const { return Tile::bytes(planes.height, planes.shift); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const Tile tile(block, planes.radices, planes.shift, shared);
    const int plane = index / planes.tiles, start = index % planes.tiles << planes.shift, width = planes.width;
    const Complex* from = spectra + Index{plane} * planes.height * planes.pairs + start;
    block.barrier();
    tile.for_each(planes.height, planes.shift, [&](int k, int line) FREQDG_LAMBDA {
      tile.at_frequency(k, line) = start + line < planes.pairs ? from[k * planes.pairs + line] : Complex{};
    });
    tile.transform<true>(planes.shift);
    const float low = ends ? ends[2 * Index{plane / planes.groups}] : -INFINITY;
    const float high = ends ? ends[2 * Index{plane / planes.groups} + 1] : INFINITY;
    with_type(planes.dtype, [&](auto type) FREQDG_LAMBDA {
      using T = decltype(type);
      T* to = static_cast<T*>(out) + planes.offset(plane);
      tile.for_each(planes.height, planes.shift + 1, [&](int h, int column) FREQDG_LAMBDA {
        const int w = 2 * start + column;
        if (w >= width) return;
        const Complex& pair = tile.at(h, column / 2);
        const float value = (column % 2 ? pair.im : pair.re) + (accumulate ? static_cast<float>(to[h * width + w]) : 0);
        to[h * width + w] = static_cast<T>(value < low ? low : value > high ? high : value);  // NaN stays
      });
    });
  }

  Planes planes;
  const Complex* spectra;
  void* out;
  bool accumulate;
  const float* ends;  // [batch, 2], to clip to, or null
};

// How the middle pass cuts the spectra. One block takes 2^shift lines of a run of planes that share a mask or an image.
struct Lines {
  Lines() = default;
  Lines(const Planes& planes, const Complex* others)
      : radices(Radices::of(planes.width)),
        height(planes.height),
        width(planes.width),
        pairs(planes.pairs),
        count(height / 2 + 1),
        shift(tile_shift(width, 3072, min(count, 16))),
        tiles(ceil_div(count, 1 << shift)),
        has_others(others != nullptr) {}

  // A second plane's lines lie beside the first's, and are transformed with them.
  Index tile_bytes() const { return Tile::bytes(width, shift + has_others); }

  FREQDG_INLINE void load(const Tile& tile, int start, const Complex* own, const Complex* other) const {
    const float scale = 1.0f / width;
    tile.for_each(pairs, shift + has_others, [&](int pair, int line) FREQDG_LAMBDA {
      const int k = start + (line & ((1 << shift) - 1));
      const Complex* from = (line >> shift ? other : own) + pair;
      Complex columns[2] = {};
      if (k < count) untangle(from[k * pairs] * scale, from[mirror(k, height) * pairs] * scale, columns, true);
      tile.at(2 * pair, line) = columns[0];
      if (2 * pair + 1 < width) tile.at(2 * pair + 1, line) = columns[1];
    });
  }

  FREQDG_INLINE void store(const Tile& tile, int start, Complex* to) const {
    tile.for_each(pairs, shift, [&](int pair, int line) FREQDG_LAMBDA {
      const int k = start + line, opposite = mirror(k, height);
      if (k >= count) return;
      Complex a = tile.at(2 * pair, line), b = 2 * pair + 1 < width ? tile.at(2 * pair + 1, line) : Complex{}, z,
              mirrored;
      if (k == opposite) a.im = b.im = 0;  // or what an edit left there would leak into the other column
      tangle(a, b, z, mirrored);
      to[k * pairs + pair] = z, to[opposite * pairs + pair] = mirrored;
    });
  }

  // Where a half spectrum, [height, width / 2 + 1], has frequency (k, w), or past the half its mirror image.
  FREQDG_INLINE int in_half(int k, int w) const {
    return 2 * w > width ? mirror(k, height) * (width / 2 + 1) + width - w : k * (width / 2 + 1) + w;
  }

  Radices radices;
  int height, width, pairs, count, shift, tiles;
  bool has_others;
};

// The mask's turn. With `others`, the spectra of x, `spectra` are a gradient's, and each piece of the batch leaves its
// sum of their products in `sums`, [pieces, groups, lines, width]. The mask may then be null.
struct Mask {
  FREQDG_INLINE Complex gain(const Lines& lines, int group, int k, int w) const {
    const float* own = mask + Index{group} * lines.height * (lines.width / 2 + 1) * 2;
    const auto entry = [&](int at) FREQDG_LAMBDA { return Complex{own[2 * at], own[2 * at + 1]}; };
    Complex value = entry(lines.in_half(k, w));
    if (w == mirror(w, lines.width))
      value = value * 0.5f + conjugate(entry(lines.in_half(mirror(k, lines.height), w))) * 0.5f;
    return (2 * w > lines.width) != backward ? conjugate(value) : value;
  }

  const float* mask;
  Complex* sums;
  bool backward;
  int batch, groups, steps;  // samples in a piece
};

// The augmentations' turn; api.h names the arguments.
struct Edit {
  FREQDG_INLINE bool is_low(const Lines& lines, int k, int w) const {
    return k <= radius && min(w, lines.width - w) <= radius;
  }

  FREQDG_INLINE Complex mixed(const Lines& lines, int image, int k, int w, Complex own, Complex other) const {
    if (!is_low(lines, k, w)) return own;
    const Polar mine = polar(own);
    return mine.direction * (mine.amplitude + weight[image] * (polar(other).amplitude - mine.amplitude));
  }

  FREQDG_INLINE Complex noisy(const Lines& lines, int image, int k, int w, Complex z) const {
    const Index at = Index{image} * lines.height * (lines.width / 2 + 1) + lines.in_half(k, w);
    if (is_low(lines, k, w)) {
      const Polar own = polar(z);
      return own.direction *
             (own.amplitude * factor[at] + shift[at] * rough_reciprocal(1.0f * lines.height * lines.width));
    }
    if (k == mirror(k, lines.height)) {
      if (w == mirror(w, lines.width)) return z;  // a real value has no phase to move
      z = z * (2 * w > lines.width ? 0.0f
                                   : 2.0f);  // the row is made real; at a phase of pi its two halves could turn apart
    }
    return z * rotation((factor[at] - 1) * phase(z) + (2 * w > lines.width ? -shift[at] : shift[at]));
  }

  const Index* partners;
  const float *weight, *factor, *shift;
  int batch, channels, radius;  // no channels: it is the mask's turn
};

struct Across {
  Index blocks() const { return !spectra ? 0 : lines.tiles * (edit.channels ? edit.batch : pieces() * mask.groups); }
  Index shared_bytes() const {
    return lines.tile_bytes() + (mask.sums ? (lines.width << lines.shift) * sizeof(Complex) : 0);
  }
  Index pieces() const { return ceil_div(mask.batch, mask.steps); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const int shift = lines.shift, width = lines.width, run = index / lines.tiles, start = index % lines.tiles << shift;
    const Tile tile(block, lines.radices, shift + lines.has_others, shared);
    Complex* totals = reinterpret_cast<Complex*>(shared + Tile::bytes(width, shift + lines.has_others));
    // The run is an image's channels, or one group's planes in a piece of the batch.
    const int group = edit.channels ? 0 : run % mask.groups,
              sample = edit.channels ? 0 : run / mask.groups * mask.steps;
    const int first = edit.channels ? run * edit.channels : sample * mask.groups + group;
    const int steps = edit.channels ? edit.channels : min(mask.steps, mask.batch - sample);
    const int partner =
        edit.partners ? static_cast<int>(edit.partners[run] % edit.batch + edit.batch) % edit.batch - run : 0;
    const Index size = Index{lines.height} * lines.pairs;
    const float area = 1.0f * lines.height * width;

    FREQDG_UNROLL(1)
    for (int step = 0; step < steps; ++step) {
      const int plane = first + step * (edit.channels ? 1 : mask.groups);
      lines.load(tile, start, spectra + plane * size,
                 (others ? others : spectra) + (plane + partner * edit.channels) * size);
      tile.transform<false>(shift + lines.has_others);
      if (edit.channels) {
        FREQDG_UNROLL(1)
        for (int i = block.thread(); i < width << shift; i += kThreads) {
          const int w = i >> shift, line = i & ((1 << shift) - 1);
          if (start + line >= lines.count) continue;
          Complex& z = tile.at_frequency(w, line);
          z = others ? edit.mixed(lines, run, start + line, w, z, tile.at_frequency(w, line + (1 << shift)))
                     : edit.noisy(lines, run, start + line, w, z);
        }
      } else {
        tile.for_each(width, shift, [&](int w, int line) FREQDG_LAMBDA {
          Complex& z = tile.at_frequency(w, line);
          if (mask.sums) {  // each total stays with one thread
            const Complex x = tile.at_frequency(w, line + (1 << shift));
            const bool smaller = abs(z.re) + abs(z.im) < abs(x.re) + abs(x.im);  // that one has room for the factor
            const Complex product = times_conjugate(z * (smaller ? area : 1), x * (smaller ? 1 : area));
            totals[(w << shift) + line] = step ? totals[(w << shift) + line] + product : product;
          }
          if (mask.mask) z = z * mask.gain(lines, group, min(start + line, lines.count - 1), w);
        });
      }
      if (edit.channels || mask.mask) {
        tile.transform<true>(shift);
        lines.store(tile, start, spectra + plane * size);
      }
      block.barrier();
    }
    if (!mask.sums) return;
    Complex* to = mask.sums + (Index{run} * lines.count + start) * width;
    tile.for_each(width, shift, [&](int w, int line) FREQDG_LAMBDA {
      if (start + line < lines.count) to[line * width + w] = totals[(w << shift) + line];
    });
  }

  Lines lines;
  Complex* spectra;
  const Complex* others;
  Mask mask;
  Edit edit;
};

// One thread adds up one entry of the mask's gradient, over the pieces in a fixed order.
struct MaskGrad {
  FREQDG_INLINE int half() const { return width / 2 + 1; }
  Index blocks() const { return out ? groups * ceil_div(Index{height} * (width / 2 + 1), kThreads) : 0; }
  Index shared_bytes() const { return 0; }

  FREQDG_INLINE void operator()(const Block& block, int index, char*) const {
    const int size = height * half(), each = ceil_div(size, kThreads), group = index / each;
    const int at = index % each * kThreads + block.thread(), h = at / half(), w = at % half(), lines = height / 2 + 1;
    if (at >= size) return;
    const Complex* from =
        sums + Index{group} * lines * width + (h < lines ? h * width + w : (height - h) * width + mirror(w, width));
    Complex total{};
    FREQDG_UNROLL(4)
    for (int piece = 0; piece < pieces; ++piece) total = total + from[Index{piece} * groups * lines * width];
    const float weight = w == mirror(w, width) ? 1 : 2;  // every other column stands for its mirror image too
    float* to = out + 2 * (Index{group} * size + at);
    to[0] = total.re * weight, to[1] = total.im * (h < lines ? weight : -weight);
  }

  const Complex* sums;
  float* out;
  int pieces, groups, height, width;
};

}  // namespace freqdg::cuda
