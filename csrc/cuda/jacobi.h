// Singular values and right singular vectors of one matrix from its Gram matrix, by one block of threads.
//
//   1. Pivoted Cholesky in float64, A + ridge = L L^H. The pivoting sorts L's columns by size, so rounding L to
//      float32 costs each singular value its own last digits and not those of the largest. The ridge makes the
//      rank full, so the null space gets a basis too; it shifts no eigenvector and no gap.
//   2. One-sided Jacobi on L's columns in shared memory. Once orthogonal, they are the eigenvectors times the
//      singular values, so no rotation is accumulated and only one matrix is stored.
//
// A team of kTeam threads owns one row in step 1 and a pair of columns in step 2.
#pragma once

#include "lanes.h"

namespace freqdg::cuda {

constexpr int kMostColumns = 128;
constexpr int kMostSweeps = 30;
constexpr double kRidge = 1e-14;  // of the trace: above float64's rounding in the Gram matrix
// A sweep that meets no cosine above this is the last. It is a few times what rounding alone produces.
constexpr float kLastCosine = 4e-7f;

template <class T, int Parts>
struct alignas(Parts * sizeof(T)) Number {
  T part[Parts];
  FREQDG_INLINE T re() const { return part[0]; }
  FREQDG_INLINE T im() const { return Parts == 2 ? part[Parts - 1] : T{0}; }
  FREQDG_INLINE static Number of(T re, T im) {
    Number number;
    number.part[Parts - 1] = im;
    number.part[0] = re;
    return number;
  }
};

inline Index solver_bytes(Index n, Index parts) {
  return 2 * n * sizeof(double) + (n * n + kThreads) * parts * sizeof(float);
}

// Slots is the number of a column's entries that one thread holds: n <= Slots * kTeam.
template <int Parts, int Slots>
class Solver {
  using Wide = Number<double, Parts>;
  using Narrow = Number<float, Parts>;

 public:
  // `gram` is X^T X for X read as a real matrix, [n * Parts, n * Parts]. `vectors` is [n, n, Parts].
  FREQDG_INLINE Solver(const Block& block, int n, const double* gram, double* vectors, double* values, double* shared)
      : block_(block),
        n_(n),
        lane_(block.thread() % kTeam),
        team_(block.thread() / kTeam),
        gram_(gram),
        vectors_(reinterpret_cast<Wide*>(vectors)),
        values_(values),
        diagonals_(shared),
        columns_(reinterpret_cast<Narrow*>(shared + 2 * n)),
        zero_(columns_ + n * n + block.thread()) {}

  FREQDG_INLINE void run() {
    double trace = 0;
    for (int i = lane_; i < n_; i += kTeam) trace += gram(i, i).re();
    trace = block_.team_sum(trace);
    if (!(trace <= 1e300)) {  // the same in every thread
      for (int i = block_.thread(); i < n_ * n_; i += kThreads) vectors_[i] = Wide::of(NAN, NAN);
      for (int i = block_.thread(); i < n_; i += kThreads) values_[i] = NAN;
      return;
    }
    *zero_ = Narrow::of(0, 0);
    factorise(trace > 0 ? 1 / trace : 0);
    for (int sweep = 0; sweep < kMostSweeps && orthogonalise(); ++sweep) {
    }
    sort_and_store(trace);
  }

 private:
  FREQDG_INLINE Wide gram(int i, int j) const {
    const int width = n_ * Parts;
    const double* g = gram_ + Parts * (i * width + j);
    return Parts == 2 ? Wide::of(g[0] + g[width + 1], g[1] - g[width]) : Wide::of(g[0], 0);
  }

  // Left-looking, with the float64 factor in `vectors_`. A row that has been a pivot has diagonal -1. The
  // diagonals alternate between two arrays, so one barrier per column is enough.
  FREQDG_INLINE void factorise(double scale) {
    for (int i = block_.thread(); i < n_; i += kThreads) diagonals_[i] = gram(i, i).re() * scale + kRidge;
    block_.barrier();
    for (int k = 0; k < n_; ++k) {
      const double* before = diagonals_ + k % 2 * n_;
      double* after = diagonals_ + (k + 1) % 2 * n_;
      const int pivot = largest(before);
      const double root = sqrt(before[pivot]), inverse = 1 / root;
      for (int i = team_; i < n_; i += kTeams) {
        double re = 0, im = 0;
        const bool open = before[i] > 0 && i != pivot;
        if (open) {
          for (int j = lane_; j < k; j += kTeam) {
            const Wide x = vectors_[i * n_ + j], y = vectors_[pivot * n_ + j];
            re += x.re() * y.re() + x.im() * y.im();
            im += x.im() * y.re() - x.re() * y.im();
          }
          const Wide entry = gram(i, pivot);
          re = (entry.re() * scale - block_.team_sum(re)) * inverse;
          if (Parts == 2) im = (entry.im() * scale - block_.team_sum(im)) * inverse;
        }
        if (lane_ == 0) {
          if (i == pivot) re = root;
          vectors_[i * n_ + k] = Wide::of(re, im);
          columns_[k * n_ + i] = Narrow::of(static_cast<float>(re), static_cast<float>(im));
          after[i] = open ? fmax(before[i] - re * re - im * im, kRidge) : -1;
        }
      }
      block_.barrier();
    }
  }

  // The index of the largest entry. Every team finds the same one.
  FREQDG_INLINE int largest(const double* entries) const {
    double best = -2;
    int index = 0;
    for (int i = lane_; i < n_; i += kTeam) {
      if (entries[i] > best) best = entries[i], index = i;
    }
    const double top = block_.team_max(best);
    return block_.team_max(best == top ? index : -1);
  }

  // One round-robin sweep; whether another is needed. A round is a chain of dependent steps that every thread waits
  // for, so it has no branch: a team without a pair goes through the motions on zeros.
  FREQDG_INLINE bool orthogonalise() {
    const int last = (n_ + 1) / 2 * 2 - 1;  // an odd count gets a column that sits out
    bool unsettled = false;
    FREQDG_UNROLL(1)
    for (int round = 0; round < last; ++round) {
      unroll<Slots * kTeam / 2 / kTeams>([&](auto turn) FREQDG_LAMBDA {
        const int pair = team_ + turn * kTeams;
        const int p = round + pair < last ? round + pair : round + pair - last;
        const int q = pair == 0 ? last : round >= pair ? round - pair : round - pair + last;
        unsettled |= rotate(columns_ + p * n_, columns_ + q * n_, (2 * pair < last) & (q < n_) ? n_ : 0);
      });
      block_.barrier();
    }
    return block_.any(unsettled);
  }

  FREQDG_INLINE bool rotate(Narrow* first, Narrow* second, int length) const {
    Narrow x[Slots], y[Slots];
    float xx = 0, yy = 0, re = 0, im = 0;  // |x|^2, |y|^2 and x^H y
    FREQDG_UNROLL()
    for (int slot = 0; slot < Slots; ++slot) {
      const int i = lane_ + slot * kTeam;
      x[slot] = *(i < length ? first + i : zero_), y[slot] = *(i < length ? second + i : zero_);
      xx += x[slot].re() * x[slot].re() + x[slot].im() * x[slot].im();
      yy += y[slot].re() * y[slot].re() + y[slot].im() * y[slot].im();
      re += x[slot].re() * y[slot].re() + x[slot].im() * y[slot].im();
      im += x[slot].re() * y[slot].im() - x[slot].im() * y[slot].re();
    }
    xx = block_.team_sum_together(xx), yy = block_.team_sum_together(yy), re = block_.team_sum_together(re);
    im = Parts == 2 ? block_.team_sum_together(im) : 0;
    // In units of the larger column, so that no square underflows. The angle need not be exact, only the rotation.
    const float unit = rough_reciprocal(fmaxf(fmaxf(xx, yy), 1e-30f));
    xx *= unit, yy *= unit, re *= unit, im *= unit;
    const float overlap = re * re + im * im, half = 0.5f * (yy - xx), square = fmaxf(half * half + overlap, 1e-36f);
    const float tangent = rough_reciprocal(half + copysignf(square * rough_rsqrt(square), half));
    const float t = overlap > 1e-15f * xx * yy ? tangent : 0, excess = t * overlap * t, cosine = rsqrt(1 + excess);
    // The cosine enters as 1 - shrink: rounded itself, it would rescale the pair a little at every step.
    const float shrink = excess * cosine * cosine * rough_reciprocal(1 + cosine);
    const float sr = t * re * cosine, si = t * im * cosine;
    FREQDG_UNROLL()
    for (int slot = 0; slot < Slots; ++slot) {
      const int i = lane_ + slot * kTeam;
      const Narrow u = x[slot], v = y[slot];
      *(i < length ? first + i : zero_) = Narrow::of(u.re() - (shrink * u.re() + sr * v.re() + si * v.im()),
                                                     u.im() - (shrink * u.im() + sr * v.im() - si * v.re()));
      *(i < length ? second + i : zero_) = Narrow::of(v.re() - (shrink * v.re() - sr * u.re() + si * u.im()),
                                                      v.im() - (shrink * v.im() - sr * u.im() - si * u.re()));
    }
    return overlap > kLastCosine * kLastCosine * xx * yy;
  }

  FREQDG_INLINE void sort_and_store(double trace) {
    double* squares = diagonals_;
    for (int k = team_; k < n_; k += kTeams) {
      double total = 0;
      for (int i = lane_; i < n_; i += kTeam) {
        const double re = columns_[k * n_ + i].re(), im = columns_[k * n_ + i].im();
        total += re * re + im * im;
      }
      total = block_.team_sum(total);
      if (lane_ == 0) squares[k] = total;
    }
    block_.barrier();
    for (int k = team_; k < n_; k += kTeams) {
      int place = 0;
      for (int j = lane_; j < n_; j += kTeam) place += j < k ? squares[j] >= squares[k] : squares[j] > squares[k];
      place = block_.team_sum(place);
      const double inverse = 1 / sqrt(squares[k]);
      for (int i = lane_; i < n_; i += kTeam) {
        const Narrow x = columns_[k * n_ + i];
        vectors_[i * n_ + place] = Wide::of(x.re() * inverse, x.im() * inverse);
      }
      if (lane_ == 0) values_[place] = sqrt(fmax(squares[k] - kRidge, 0.0) * trace);
    }
  }

  const Block& block_;
  const int n_, lane_, team_;
  const double* const gram_;
  Wide* const vectors_;
  double* const values_;
  double* const diagonals_;
  Narrow* const columns_;  // [n, n], one column of L after another
  Narrow* const zero_;     // this thread's own, in place of entries that do not exist
};

template <int Parts, int Slots>
struct Variant {
  static constexpr int kParts = Parts, kSlots = Slots;
};

// body(the variant that serves n columns)
template <class F>
auto with_variant(int n, int parts, F body) {
  if (n <= 2 * kTeam) return parts == 2 ? body(Variant<2, 2>{}) : body(Variant<1, 2>{});
  if (n <= 4 * kTeam) return parts == 2 ? body(Variant<2, 4>{}) : body(Variant<1, 4>{});
  return parts == 2 ? body(Variant<2, 8>{}) : body(Variant<1, 8>{});
}

}  // namespace freqdg::cuda
