// Singular values and right singular vectors of one matrix from its Gram matrix, by one block of threads.
//
//   1. Pivoted Cholesky in float64, A + ridge = L L^H. The pivoting sorts L's columns by size, so rounding L to
//      float32 costs each singular value its own last digits and not those of the largest. The ridge makes the
//      rank full, so the null space gets a basis too; it shifts no eigenvector and no gap.
//   2. One-sided Jacobi on L's columns in shared memory. Once orthogonal, they are the eigenvectors times the
//      singular values, so no rotation is accumulated and only one matrix is stored.
//
// A team of kTeam threads owns one row in step 1 and one pair of columns in step 2. The code is written over a
// `Block` policy (thread, threads, barrier, any, team_sum, team_max), so that the tests run it on host threads.
#pragma once

#include <cmath>
#include <cstddef>

#ifdef __CUDACC__
#define FREQDG_DEVICE __device__ __forceinline__
#define FREQDG_UNROLL _Pragma("unroll")
#else
#define FREQDG_DEVICE inline
#define FREQDG_UNROLL
#endif

namespace freqdg::jacobi {

constexpr int kTeam = 16;
constexpr int kMostColumns = 128;
constexpr int kMostSweeps = 30;
constexpr double kRidge = 1e-14;  // of the trace: above float64's rounding in the Gram matrix
// A sweep that meets no cosine above this is the last. It is a few times what rounding alone produces.
constexpr float kLastCosine = 4e-7f;

template <class T, int Parts>
struct alignas(Parts * sizeof(T)) Number {
  T part[Parts];
  FREQDG_DEVICE T re() const { return part[0]; }
  FREQDG_DEVICE T im() const { return Parts == 2 ? part[Parts - 1] : T{0}; }
  FREQDG_DEVICE static Number of(T re, T im) {
    Number number;
    number.part[Parts - 1] = im;
    number.part[0] = re;
    return number;
  }
};

inline int block_threads(int n) { return (n + 3) / 4 * 2 * kTeam; }  // a team per pair, in whole warps
inline std::size_t shared_bytes(int n, int parts) { return 2 * n * sizeof(double) + n * n * parts * sizeof(float); }

// Slots is the number of a column's entries that one thread holds: n <= Slots * kTeam.
template <int Parts, int Slots, class Block>
class Solver {
  using Wide = Number<double, Parts>;
  using Narrow = Number<float, Parts>;

 public:
  // `gram` is X^T X for X read as a real matrix, [n * Parts, n * Parts]. `vectors` is [n, n, Parts].
  FREQDG_DEVICE Solver(Block& block, int n, const double* gram, double* vectors, double* values, double* shared)
      : block_(block),
        n_(n),
        lane_(block.thread() % kTeam),
        team_(block.thread() / kTeam),
        teams_(block.threads() / kTeam),
        gram_(gram),
        vectors_(reinterpret_cast<Wide*>(vectors)),
        values_(values),
        diagonals_(shared),
        columns_(reinterpret_cast<Narrow*>(shared + 2 * n)) {}

  FREQDG_DEVICE void run() {
    double trace = 0;
    for (int i = lane_; i < n_; i += kTeam) trace += gram(i, i).re();
    trace = block_.team_sum(trace);
    if (!(trace <= 1e300)) {  // the same in every thread
      for (int i = block_.thread(); i < n_ * n_; i += block_.threads()) vectors_[i] = Wide::of(NAN, NAN);
      for (int i = block_.thread(); i < n_; i += block_.threads()) values_[i] = NAN;
      return;
    }
    factorise(trace > 0 ? 1 / trace : 0);
    for (int sweep = 0; sweep < kMostSweeps && orthogonalise(); ++sweep) {
    }
    sort_and_store(trace);
  }

 private:
  FREQDG_DEVICE Wide gram(int i, int j) const {
    const int width = n_ * Parts;
    const double* g = gram_ + Parts * (i * width + j);
    return Parts == 2 ? Wide::of(g[0] + g[width + 1], g[1] - g[width]) : Wide::of(g[0], 0);
  }

  // Left-looking, with the float64 factor in `vectors_`. A row that has been a pivot has diagonal -1. The
  // diagonals alternate between two arrays, so one barrier per column is enough.
  FREQDG_DEVICE void factorise(double scale) {
    for (int i = block_.thread(); i < n_; i += block_.threads()) diagonals_[i] = gram(i, i).re() * scale + kRidge;
    block_.barrier();
    for (int k = 0; k < n_; ++k) {
      const double* before = diagonals_ + k % 2 * n_;
      double* after = diagonals_ + (k + 1) % 2 * n_;
      const int pivot = largest(before);
      const double root = sqrt(before[pivot]), inverse = 1 / root;
      for (int i = team_; i < n_; i += teams_) {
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
  FREQDG_DEVICE int largest(const double* entries) const {
    double best = -2;
    int index = 0;
    for (int i = lane_; i < n_; i += kTeam) {
      if (entries[i] > best) best = entries[i], index = i;
    }
    const double top = block_.team_max(best);
    return block_.team_max(best == top ? index : -1);
  }

  // One round-robin sweep; whether another is needed.
  FREQDG_DEVICE bool orthogonalise() {
    const int last = (n_ + 1) / 2 * 2 - 1;  // an odd count gets a column that sits out
    bool unsettled = false;
    for (int round = 0; round < last; ++round) {
      for (int pair = team_; 2 * pair < last; pair += teams_) {
        const int p = round + pair < last ? round + pair : round + pair - last;
        const int q = pair == 0 ? last : round >= pair ? round - pair : round - pair + last;
        if (q < n_) unsettled |= rotate(columns_ + p * n_, columns_ + q * n_);
      }
      block_.barrier();
    }
    return block_.any(unsettled);
  }

  FREQDG_DEVICE bool rotate(Narrow* first, Narrow* second) const {
    Narrow x[Slots], y[Slots];
    float xx = 0, yy = 0, re = 0, im = 0;  // |x|^2, |y|^2 and x^H y
    FREQDG_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      const int i = lane_ + slot * kTeam;
      x[slot] = i < n_ ? first[i] : Narrow::of(0, 0);
      y[slot] = i < n_ ? second[i] : Narrow::of(0, 0);
      xx += x[slot].re() * x[slot].re() + x[slot].im() * x[slot].im();
      yy += y[slot].re() * y[slot].re() + y[slot].im() * y[slot].im();
      re += x[slot].re() * y[slot].re() + x[slot].im() * y[slot].im();
      im += x[slot].re() * y[slot].im() - x[slot].im() * y[slot].re();
    }
    xx = block_.team_sum(xx), yy = block_.team_sum(yy), re = block_.team_sum(re);
    im = Parts == 2 ? block_.team_sum(im) : 0;
    // In units of the larger column, so that no square underflows.
    const float unit = 1 / fmaxf(xx, yy);
    xx *= unit, yy *= unit, re *= unit, im *= unit;
    const float overlap = re * re + im * im, half = 0.5f * (yy - xx);
    if (!(overlap > 1e-15f * xx * yy)) return false;
    const float t = 1 / (half + copysignf(sqrtf(half * half + overlap), half));
    // The cosine enters as 1 - shrink: rounded itself, it would rescale the pair a little at every step.
    const float secant = sqrtf(1 + t * t * overlap), shrink = t * t * overlap / (secant * (1 + secant));
    const float sr = t * re / secant, si = t * im / secant;
    FREQDG_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      const int i = lane_ + slot * kTeam;
      if (i >= n_) break;
      const Narrow u = x[slot], v = y[slot];
      first[i] = Narrow::of(u.re() - (shrink * u.re() + sr * v.re() + si * v.im()),
                            u.im() - (shrink * u.im() + sr * v.im() - si * v.re()));
      second[i] = Narrow::of(v.re() - (shrink * v.re() - sr * u.re() + si * u.im()),
                             v.im() - (shrink * v.im() - sr * u.im() - si * u.re()));
    }
    return overlap > kLastCosine * kLastCosine * xx * yy;
  }

  FREQDG_DEVICE void sort_and_store(double trace) {
    double* squares = diagonals_;
    for (int k = team_; k < n_; k += teams_) {
      double total = 0;
      for (int i = lane_; i < n_; i += kTeam) {
        const double re = columns_[k * n_ + i].re(), im = columns_[k * n_ + i].im();
        total += re * re + im * im;
      }
      total = block_.team_sum(total);
      if (lane_ == 0) squares[k] = total;
    }
    block_.barrier();
    for (int k = team_; k < n_; k += teams_) {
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

  Block& block_;
  const int n_, lane_, team_, teams_;
  const double* const gram_;
  Wide* const vectors_;
  double* const values_;
  double* const diagonals_;
  Narrow* const columns_;  // [n, n], one column of L after another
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

}  // namespace freqdg::jacobi
