// The CUDA module. Each op takes a device, a stream, a workspace (see Call in api.h), and then its struct's fields in
// order, with addresses as integers. It returns the workspace's size, and without one each launch's name, blocks and
// shared bytes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <utility>

#include "api.h"

namespace freqdg::cuda {
namespace {

namespace py = pybind11;

// Becomes whichever field it initialises.
struct Field {
  template <class T>
  operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      return reinterpret_cast<T>(value.cast<std::uintptr_t>());
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(value.cast<int>());
    } else {
      return value.cast<T>();
    }
  }
  py::object value;
};

template <class Args, std::size_t... I>
auto bound(void (*op)(const Args&, Call&), std::index_sequence<I...>) {
  return [op](int device, std::uintptr_t stream, std::uintptr_t workspace, const py::args& fields) {
    if (fields.size() != sizeof...(I)) throw py::type_error("the count of arguments is not that of the op's fields");
    const Args args{Field{fields[I]}...};
    Call call{device, stream, workspace, 0, {}};
    {
      const py::gil_scoped_release without_gil;
      op(args, call);
    }
    std::vector<std::tuple<const char*, Index, Index>> launches;
    for (const Call::Launch& launch : call.launches)
      launches.emplace_back(launch.name, launch.blocks, launch.shared_bytes);
    return std::pair{call.used, launches};
  };
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.def("shared_limit", &shared_limit);
  module.def("spectral_filter", bound(spectral_filter, std::make_index_sequence<12>{}));
  module.def("bilinear", bound(bilinear, std::make_index_sequence<21>{}));
  module.def("augment", bound(augment, std::make_index_sequence<14>{}));
  module.def("layer", bound(layer, std::make_index_sequence<24>{}));
  module.def("project", bound(project, std::make_index_sequence<12>{}));
}

}  // namespace freqdg::cuda
