// The CUDA module. It takes addresses, sizes and a stream that freqdg/ops/native has checked.
#include <pybind11/pybind11.h>

#include "launch.h"

PYBIND11_MODULE(_cuda, module) {
  using Raw = std::uintptr_t;
  module.def("fits", &freqdg::jacobi::fits);
  module.def(
      "solve",
      [](int device, Raw stream, std::int64_t batch, int n, int parts, Raw gram, Raw vectors, Raw values) {
        freqdg::jacobi::launch(device, stream, batch, n, parts, reinterpret_cast<const double*>(gram),
                               reinterpret_cast<double*>(vectors), reinterpret_cast<double*>(values));
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());
}
