// A role is what one block does. Roles that do not depend on each other share a launch, since at the usual sizes a
// launch costs as much as its work.
#pragma once

#include <stdexcept>

#include "lanes.h"

namespace freqdg::cuda {

// An H100's. A constant, so that sums split alike on every GPU.
constexpr Index kMultiprocessors = 132;

inline int narrow(Index size) { return static_cast<int>(size); }

inline void require(bool condition, const char* reason) {
  if (!condition) throw std::invalid_argument(reason);
}

template <class First, class Second>
struct Both {
  Index blocks() const { return first.blocks() + second.blocks(); }
  Index shared_bytes() const {
    return max(first.blocks() ? first.shared_bytes() : 0, second.blocks() ? second.shared_bytes() : 0);
  }
  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    index < split ? first(block, index, shared) : second(block, index - split, shared);
  }

  First first;
  Second second;
  int split;
};

// The blocks that take longest should come first.
template <class First, class Second>
Both<First, Second> operator|(const First& first, const Second& second) {
  return {first, second, static_cast<int>(first.blocks())};
}

template <int Resident = 2, class Role>
void launch(Call& call, const char* name, const Role& role) {
  const Index blocks = role.blocks(), bytes = role.shared_bytes();
  if (blocks == 0) return;
  require(blocks <= INT32_MAX, "it would take 2^31 blocks or more");
  if (call.workspace) return start<Resident>(call, narrow(blocks), narrow(bytes), role);
  call.launches.push_back({name, blocks, bytes});
}

}  // namespace freqdg::cuda
