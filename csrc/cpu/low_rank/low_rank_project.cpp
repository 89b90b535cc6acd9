// The truncated SVD, one matrix per task or team at a time: Gram matrix and eigenvectors in float64, thin products
// after.
//
// A complex matrix is read as the real one [rows, 2 columns] that it is in memory, and a complex right-hand factor
// as its real embedding, with 2 x 2 blocks (re, im; -im, re). Every product is then a real one.
#include "low_rank/eigh.h"
#include "support/convert.h"
#include "support/gemm.h"

namespace freqdg::FREQDG_ISA {
namespace {

// Rounding error in the backward grows with sigma_1 / sigma_rank. Past this ratio it runs in float64.
constexpr double kFloatCondition = 100;
// Sums over rows are taken in blocks, which stay in cache and keep rounding error from growing with the height.
constexpr Index kRowBlock = 256;

constexpr Index kSpare = kGemmSpare / sizeof(double);

struct Sizes {
  Sizes(const ProjectArgs& args, Index members)
      : n(args.columns),
        parts(args.parts),
        width(n * parts),
        kept(args.rank * parts),
        stride(round_up(width, kLanes) + kLanes),
        thin(round_up(kept, kLanes)),
        blocks(round_up(ceil_div(args.rows, kRowBlock), members)),
        block(ceil_div(args.rows, blocks)) {}

  // Scratch in doubles, of a task and of each member. The extra vector in `stride` keeps a column from landing in one
  // cache set.
  Index forward() const { return (width + kept) * stride + 4 * plane() + eigh_workspace(n); }
  Index backward() const { return (2 * kept + width) * stride + 2 * width * thin; }
  Index member_forward() const { return kSpare + (block + width) * stride + block * thin; }
  Index member_backward() const { return kSpare + 2 * block * stride + (2 * block + width) * thin; }
  Index plane() const { return n * eigh_stride(n); }

  const Index n, parts, width, kept, stride, thin, blocks, block;
};

template <class T>
T* take(double*& scratch, Index count) {
  T* taken = reinterpret_cast<T*>(scratch);
  scratch += count;
  return taken;
}

// One matrix of the batch, converted to and from the working type T a block of rows at a time.
class Matrix {
 public:
  Matrix(const ProjectArgs& args, const Sizes& sizes, Index index) : args_(args), s_(sizes), index_(index) {}

  template <class T>
  void get(const void* array, Index row, Index rows, T scale, T* to) const {
    with_type(args_.dtype, [&](auto type) {
      const auto* from = static_cast<const decltype(type)*>(array) + (index_ * args_.rows + row) * s_.width;
      for (Index i = 0; i < rows; ++i, from += s_.width, to += s_.stride) {
        for (Index j = 0; j < s_.width; j += kLanes) {
          using Wide = typename VectorOf<T, kLanes * sizeof(T)>::type;
          const Wide values = __builtin_convertvector(read(from + j, s_.width - j), Wide) * scale;
          __builtin_memcpy(to + j, &values, sizeof values);
        }
      }
    });
  }

  template <class T>
  void put(const T* from, Index row, Index rows, T scale) const {
    with_type(args_.dtype, [&](auto type) {
      auto* to = static_cast<decltype(type)*>(args_.out) + (index_ * args_.rows + row) * s_.width;
      for (Index i = 0; i < rows; ++i, from += s_.stride, to += s_.width) {
        for (Index j = 0; j < s_.width; j += kLanes) {
          typename VectorOf<T, kLanes * sizeof(T)>::type values;
          __builtin_memcpy(&values, from + j, sizeof values);
          write(to + j, __builtin_convertvector(values * scale, Floats), s_.width - j);
        }
      }
    });
  }

  double* values() const { return args_.values + index_ * s_.n; }
  double* vectors() const { return args_.vectors + index_ * s_.n * s_.width; }

  // A power of two near 1 / sigma_1.
  float scale() const {
    int exponent = 0;
    __builtin_frexp(values()[0], &exponent);
    return normaliser(exponent + 127);
  }

  // The embedding of the first `count` singular vectors, [width, count * parts], padded with zeros.
  template <class T>
  void embed_vectors(Index count, T* to) const {
    clear(to, s_.width * s_.stride);
    for (Index i = 0; i < s_.n; ++i) {
      const double* from = vectors() + i * s_.width;
      T* row = to + i * s_.parts * s_.stride;
      for (Index j = 0; j < count * s_.parts; ++j) row[j] = static_cast<T>(from[j]);
      for (Index j = 0; s_.parts == 2 && j < 2 * count; j += 2) {
        row[s_.stride + j] = -row[j + 1];
        row[s_.stride + j + 1] = row[j];
      }
    }
  }

 private:
  const ProjectArgs& args_;
  const Sizes& s_;
  const Index index_;
};

// to[kept, width] = from[width, kept]^T, padded with zeros.
template <class T>
void transpose_thin(const Sizes& s, const T* from, Index from_stride, T* to) {
  clear(to, s.kept * s.stride);
  for (Index i = 0; i < s.width; ++i) {
    for (Index j = 0; j < s.kept; ++j) to[j * s.stride + i] = from[i * from_stride + j];
  }
}

// Fills the matrix's singular values and vectors from the upper triangle of its real Gram matrix.
void decompose(const Team& team, const Sizes& s, const double* gram, const Matrix& matrix, double* scratch) {
  double trace = 0;
  for (Index i = 0; i < s.width; ++i) trace += gram[i * s.stride + i];
  if (!__builtin_isfinite(trace)) {
    for (Index i = 0; i < s.n; ++i) matrix.values()[i] = __builtin_nan("");
    for (Index i = 0; i < s.n * s.width; ++i) matrix.vectors()[i] = __builtin_nan("");
    return;
  }
  const bool complex = s.parts == 2;
  const Index stride = eigh_stride(s.n);
  const double scale = trace > 0 ? 1 / trace : 0;
  const Planes a{scratch, complex ? scratch + s.plane() : nullptr};
  const Planes v{scratch + 2 * s.plane(), scratch + 3 * s.plane()};
  clear(scratch, s.parts * s.plane());
  for (Index i = 0; i < s.n; ++i) {
    for (Index j = i; j < s.n; ++j) {
      const double* g = gram + s.parts * (i * s.stride + j);
      a.re[i * stride + j] = a.re[j * stride + i] = scale * (complex ? g[0] + g[s.stride + 1] : g[0]);
      if (complex && j > i) a.im[j * stride + i] = -(a.im[i * stride + j] = scale * (g[1] - g[s.stride]));
    }
  }
  eigh(team, s.n, a, matrix.values(), v, scratch + 4 * s.plane());
  for (Index i = 0; i < s.n; ++i) {
    matrix.values()[i] = __builtin_sqrt(max(matrix.values()[i], 0.0) * trace);
    double* to = matrix.vectors() + i * s.width;
    for (Index j = 0; j < s.n; ++j) {
      const Index at = complex ? in_slabs<kSlab / 2>(s.n, i, j) : in_slabs<kSlab>(s.n, i, j);
      to[j * s.parts] = v.re[at];
      if (complex) to[2 * j + 1] = v.im[at];
    }
  }
}

// The threads that work on one matrix. Each takes some of its blocks of rows.
struct Workers {
  // body(member, first row, rows, whether the member has had a block before)
  template <class F>
  void for_each_block(F body) const {
    team.run([&](Index part, Index member) {
      const Range mine = share(blocks, team.size, part);
      for (Index i = mine.begin; i < mine.end; ++i) {
        const Range block = share(rows, blocks, i);
        body(member, block.begin, block.size(), i > mine.begin);
      }
    });
  }

  // Adds the other members' arrays to the first one's.
  template <class F>
  auto total(Index count, F array_of) const {
    auto* first = array_of(team.first);
    for (Index part = 1; part < team.size; ++part) {
      const auto* other = array_of(team.first + part);
      for (Index i = 0; i < count; ++i) first[i] += other[i];
    }
    return first;
  }

  Team team;
  Index rows, blocks;
  const PerTask<double>& scratch;
};

void forward(const ProjectArgs& args, const Sizes& s, const Matrix& matrix, const Workers& workers, double* scratch) {
  float* kept = take<float>(scratch, s.width * s.stride);
  float* kept_t = take<float>(scratch, s.kept * s.stride);
  const auto gram_of = [&](Index member) { return workers.scratch[member] + kSpare; };

  // Squares of float32 neither overflow nor underflow in float64, so the Gram matrix needs no scale.
  const Index band = s.width * s.block <= 32 << 10 ? kGemmVectors * kLanesOf<double> : 96;
  workers.for_each_block([&](Index member, Index row, Index rows, bool again) {
    double *gram = gram_of(member), *wide = gram + s.width * s.stride;
    if (!again && workers.team.size > 1) clear(gram, s.width * s.stride);
    matrix.get(args.x, row, rows, 1.0, wide);
    for (Index j = 0; j < s.width; j += band) {
      const Index end = min(j + band, s.width);
      blocked_gemm<double>(end, end - j, rows, {wide, 1, s.stride}, wide + j, s.stride, gram + j, s.stride, again,
                           workers.scratch[member]);
    }
  });
  decompose(workers.team, s, workers.total(s.width * s.stride, gram_of), matrix, scratch);

  const float scale = matrix.scale();
  matrix.embed_vectors(args.rank, kept);
  transpose_thin(s, kept, s.stride, kept_t);
  workers.for_each_block([&](Index member, Index row, Index rows, bool) {
    double* own = workers.scratch[member];
    float *spare = take<float>(own, kSpare), *x = take<float>(own, s.block * s.stride);
    float* xk = take<float>(own, s.block * s.thin);
    matrix.get(args.x, row, rows, scale, x);
    blocked_gemm<float>(rows, s.kept, s.width, {x, s.stride, 1}, kept, s.stride, xk, s.thin, false, spare);
    blocked_gemm<float>(rows, s.width, s.kept, {xk, s.thin, 1}, kept_t, s.stride, x, s.stride, false, spare);
    matrix.put(x, row, rows, 1 / scale);
  });
}

// Turns the real product A^T B into the embedding of the complex A^H B.
template <class T>
void fold(const Sizes& s, T* product) {
  for (Index i = 0; i < s.width; i += 2) {
    T *upper = product + i * s.thin, *lower = upper + s.thin;
    for (Index j = 0; j < s.kept; j += 2) {
      upper[j] = lower[j + 1] = upper[j] + lower[j + 1];
      lower[j] = -(upper[j + 1] -= lower[j]);
    }
  }
}

// One member's block of rows in the backward.
template <class T>
struct Block {
  Block(const Sizes& s, double* scratch)
      : spare(take<T>(scratch, kSpare)),
        x(take<T>(scratch, s.block * s.stride)),
        g(take<T>(scratch, s.block * s.stride)),
        xk(take<T>(scratch, s.block * s.thin)),
        gk(take<T>(scratch, s.block * s.thin)),
        mk(take<T>(scratch, s.width * s.thin)) {}

  T *const spare, *const x, *const g, *const xk, *const gk, *const mk;
};

// With Z = D [(D^H M K) / gaps], where M K = X^H (G K) + G^H (X K):  dX = (G K + X Z) K^H + (X K) Z^H.
template <class T>
void backward(const ProjectArgs& args, const Sizes& s, const Matrix& matrix, const Workers& workers, double* scratch) {
  T *v = take<T>(scratch, s.width * s.stride), *kept_t = take<T>(scratch, s.kept * s.stride);
  T *z_t = take<T>(scratch, s.kept * s.stride), *z = take<T>(scratch, s.width * s.thin);
  T* turn = take<T>(scratch, s.width * s.thin);
  const T scale = matrix.scale();
  const Index dropped = s.width - s.kept;
  matrix.embed_vectors(s.n, v);

  const auto block_of = [&](Index member) { return Block<T>(s, workers.scratch[member]); };
  const auto load_block = [&](const Block<T>& b, Index row, Index rows) {
    matrix.get(args.x, row, rows, scale, b.x);
    matrix.get(args.grad, row, rows, T{1}, b.g);
    blocked_gemm<T>(rows, s.kept, s.width, {b.x, s.stride, 1}, v, s.stride, b.xk, s.thin, false, b.spare);
    blocked_gemm<T>(rows, s.kept, s.width, {b.g, s.stride, 1}, v, s.stride, b.gk, s.thin, false, b.spare);
  };
  // to[rows, kept] = left[rows, depth] right[depth, kept], with the rows shared out
  const auto multiply = [&](Index rows, Index depth, Strided<T> left, const T* right, T* to) {
    workers.team.run([&](Index part, Index member) {
      const Range mine = share(rows, workers.team.size, part);
      if (mine.size() == 0) return;
      blocked_gemm<T>(mine.size(), s.kept, depth,
                      {left.data + mine.begin * left.row_stride, left.row_stride, left.column_stride}, right, s.thin,
                      to + mine.begin * s.thin, s.thin, false, block_of(member).spare);
    });
  };
  workers.for_each_block([&](Index member, Index row, Index rows, bool again) {
    const Block<T> b = block_of(member);
    load_block(b, row, rows);
    blocked_gemm<T>(s.width, s.kept, rows, {b.x, 1, s.stride}, b.gk, s.thin, b.mk, s.thin, again, b.spare);
    blocked_gemm<T>(s.width, s.kept, rows, {b.g, 1, s.stride}, b.xk, s.thin, b.mk, s.thin, true, b.spare);
  });
  T* mk = workers.total(s.width * s.thin, [&](Index member) { return block_of(member).mk; });
  if (s.parts == 2) fold(s, mk);

  multiply(dropped, s.width, {v + s.kept, 1, s.stride}, mk, turn);
  const auto eigenvalue = [&](Index i) { return matrix.values()[i] * scale * matrix.values()[i] * scale; };
  for (Index j = args.rank; j < s.n; ++j) {
    for (Index i = 0; i < args.rank; ++i) {
      const double gap = eigenvalue(i) - eigenvalue(j);
      const double damped = max(gap, args.tie * eigenvalue(i) + args.noise * eigenvalue(0));
      const T factor = gap > 0 ? static_cast<T>(gap / (damped * damped)) : 0;
      T* entry = turn + s.parts * ((j - args.rank) * s.thin + i);
      entry[0] *= factor;
      if (s.parts == 2) entry[1] *= factor, entry[s.thin] *= factor, entry[s.thin + 1] *= factor;
    }
  }
  multiply(s.width, dropped, {v + s.kept, s.stride, 1}, turn, z);
  transpose_thin(s, v, s.stride, kept_t);
  transpose_thin(s, z, s.thin, z_t);

  workers.for_each_block([&](Index member, Index row, Index rows, bool) {
    const Block<T> b = block_of(member);
    if (workers.blocks > workers.team.size) load_block(b, row, rows);
    blocked_gemm<T>(rows, s.kept, s.width, {b.x, s.stride, 1}, z, s.thin, b.gk, s.thin, true, b.spare);
    blocked_gemm<T>(rows, s.width, s.kept, {b.gk, s.thin, 1}, kept_t, s.stride, b.g, s.stride, false, b.spare);
    blocked_gemm<T>(rows, s.width, s.kept, {b.xk, s.thin, 1}, z_t, s.stride, b.g, s.stride, true, b.spare);
    matrix.put(b.g, row, rows, T{1});
  });
}

}  // namespace

void low_rank_project(const ProjectArgs& args, Runtime& runtime) {
  const double operations =
      4.0 * (args.rows + 8 * args.columns) * args.columns * args.parts * args.columns * args.parts;
  // With too few matrices, the threads share each one. Each member has a Gram matrix, so it must have rows enough.
  const Index sharers =
      min(useful_threads(runtime, operations / 4), max<Index>(8 * args.rows / (args.columns + 128), 1));
  const Index members = 2 * args.batch <= sharers ? sharers : 1;
  const Index tasks = members > 1 ? 1 : min(args.batch, useful_threads(runtime, args.batch * operations));
  const Sizes sizes(args, members);
  const PerTask<double> scratch(runtime, tasks, args.grad ? sizes.backward() : sizes.forward());
  const PerTask<double> blocks(runtime, tasks * members, args.grad ? sizes.member_backward() : sizes.member_forward());
  parallel(runtime, tasks, [&](Index task) {
    const Workers workers{{runtime, task, members}, args.rows, sizes.blocks, blocks};
    const Range range = share(args.batch, tasks, task);
    for (Index index = range.begin; index < range.end; ++index) {
      const Matrix matrix(args, sizes, index);
      if (!args.grad) {
        forward(args, sizes, matrix, workers, scratch[task]);
      } else if (matrix.values()[0] <= kFloatCondition * matrix.values()[args.rank - 1]) {
        backward<float>(args, sizes, matrix, workers, scratch[task]);
      } else {
        backward<double>(args, sizes, matrix, workers, scratch[task]);
      }
    }
  });
}

}  // namespace freqdg::FREQDG_ISA
