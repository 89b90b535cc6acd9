// The CPU module. It takes addresses and sizes that freqdg/ops/native has checked, and releases the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "api.h"

namespace freqdg {
namespace {

namespace py = pybind11;

struct Kernels {
  const char* isa;
  const char* (*spectral_filter)(const FilterArgs&, Runtime&);
  void (*augment)(const AugmentArgs&, Runtime&);
  void (*low_rank_project)(const ProjectArgs&, Runtime&);
  void (*thin_products)(const ThinArgs&, Runtime&);
  void (*bilinear)(const BilinearArgs&, Runtime&);
  void (*convolution)(const ConvolutionArgs&, Runtime&);
};
#define FREQDG_KERNELS(isa)                                                                             \
  Kernels {                                                                                             \
    #isa, isa::spectral_filter, isa::augment, isa::low_rank_project, isa::thin_products, isa::bilinear, \
        isa::convolution                                                                                \
  }

// What this processor runs, narrowest first.
std::vector<Kernels> usable_kernels() {
  std::vector<Kernels> usable{FREQDG_KERNELS(baseline)};
#ifdef FREQDG_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return usable;
  usable.push_back(FREQDG_KERNELS(avx2));
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    usable.push_back(FREQDG_KERNELS(avx512));
  }
#endif
  return usable;
}

struct Address {
  std::uintptr_t value;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};
using Raw = std::uintptr_t;

class Engine {
 public:
  Engine(const Kernels& kernels, Raw parallel_for)
      : kernels_(kernels), parallel_for_(reinterpret_cast<Runtime::ParallelFor>(parallel_for)) {}

  const char* isa() const { return kernels_.isa; }

  const char* spectral_filter(Index threads, int dtype, Index batch, Index groups, Index depth, Index height,
                              Index width, Index channels, Index stride, Raw x, Raw grad, Raw mask, Raw out,
                              Raw mask_grad) const {
    require(batch > 0 && groups > 0 && depth > 0 && height > 0 && width > 0 && channels > 0);
    Runtime runtime(parallel_for_, threads);
    return kernels_.spectral_filter(
        {Dtype{dtype}, batch, groups * depth, height, width, channels, stride, Address{x}, Address{grad}, Address{mask},
         Address{out}, Address{mask_grad}, &runtime.plan(height), &runtime.plan(width), depth, &runtime.plan(depth)},
        runtime);
  }

  void augment(Index threads, int dtype, Index batch, Index channels, Index height, Index width, Index radius,
               Raw images, Raw others, Raw partners, Raw weight, Raw factor, Raw shift, Raw out) const {
    require(batch > 0 && channels > 0 && height > 0 && width > 0 && radius >= 0);
    Runtime runtime(parallel_for_, threads);
    kernels_.augment(
        {Dtype{dtype}, batch, channels, height, width, radius, Address{images}, Address{others}, Address{partners},
         Address{weight}, Address{factor}, Address{shift}, Address{out}, &runtime.plan(height), &runtime.plan(width)},
        runtime);
  }

  void low_rank_project(Index threads, int dtype, Index batch, Index rows, Index columns, Index parts, Index rank,
                        Raw x, Raw grad, Raw out, Raw vectors, Raw values, double tie, double noise) const {
    require(batch > 0 && 0 < rank && rank < columns && rank < rows && (parts == 1 || parts == 2));
    Runtime runtime(parallel_for_, threads);
    kernels_.low_rank_project({Dtype{dtype}, batch, rows, columns, parts, rank, Address{x}, Address{grad}, Address{out},
                               Address{vectors}, Address{values}, tie, noise},
                              runtime);
  }

  void thin_products(Index threads, int dtype, Index batch, Index rows, Index channels, Index stride, Index width,
                     bool spectral, bool is_up, bool accumulate, Raw weight, Raw wide, Raw thin, Raw wide_out,
                     Raw thin_out, Raw weight_grad) const {
    require(batch > 0 && rows > 0 && channels > 0 && width > 0 && !(wide_out && thin_out));
    Runtime runtime(parallel_for_, threads);
    kernels_.thin_products({Dtype{dtype}, batch, rows, channels, stride, width,
                            spectral ? &runtime.plan(channels) : nullptr, is_up, accumulate, Address{weight},
                            Address{wide}, Address{thin}, Address{wide_out}, Address{thin_out}, Address{weight_grad}},
                           runtime);
  }

  void bilinear(Index threads, int dtype, Index batch, Index channels_a, Index channels_b, Index positions,
                Index classes, double eps, bool sign_root, bool transposed, Raw a, Raw b, Raw weight, Raw grad, Raw out,
                Raw inverse_norm, Raw a_grad, Raw b_grad, Raw weight_grad) const {
    require(batch > 0 && channels_a > 0 && channels_b > 0 && positions > 0 && (weight ? classes > 0 : classes == 0));
    Runtime runtime(parallel_for_, threads);
    kernels_.bilinear({Dtype{dtype}, batch, channels_a, channels_b, positions, classes, eps, sign_root, transposed,
                       Address{a}, Address{b}, Address{weight}, Address{grad}, Address{out}, Address{inverse_norm},
                       Address{a_grad}, Address{b_grad}, Address{weight_grad}},
                      runtime);
  }

  void convolution(Index threads, Index batch, Index height, Index width, Index channels, Index filters, Index tile,
                   Raw x, Raw grad, Raw weight, Raw out, Raw weight_grad) const {
    require(batch > 0 && height > 0 && width > 0 && channels > 0 && filters > 0 && (channels | filters) % 16 == 0);
    require(tile == 4 || tile == 7);
    Runtime runtime(parallel_for_, threads);
    kernels_.convolution({batch, height, width, channels, filters, tile, Address{x}, Address{grad}, Address{weight},
                          Address{out}, Address{weight_grad}},
                         runtime);
  }

 private:
  static void require(bool sizes_are_valid) {
    if (!sizes_are_valid) throw std::invalid_argument("a size is outside the kernel's range");
  }

  Kernels kernels_;
  Runtime::ParallelFor parallel_for_;
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  py::class_<Engine>(module, "Engine")
      .def_property_readonly("isa", &Engine::isa)
      .def("spectral_filter", &Engine::spectral_filter, without_gil)
      .def("augment", &Engine::augment, without_gil)
      .def("low_rank_project", &Engine::low_rank_project, without_gil)
      .def("thin_products", &Engine::thin_products, without_gil)
      .def("bilinear", &Engine::bilinear, without_gil)
      .def("convolution", &Engine::convolution, without_gil);
  module.def("engines", [](Raw parallel_for) {
    std::vector<Engine> engines;
    for (const Kernels& kernels : usable_kernels()) engines.emplace_back(kernels, parallel_for);
    return engines;
  });
}

}  // namespace freqdg
