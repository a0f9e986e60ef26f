// How a source file hands its kernels to Python.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "buffer.h"

namespace sparsecl {

namespace py = pybind11;

// A static instance in each source file adds that file's kernels to the module.
struct Exports {
  explicit Exports(void (*add)(py::module_&));
};

// torch applies its thread count to a calling thread only when asked for it.
struct FollowTorchThreads {
  FollowTorchThreads();
};

// Pass to `def` for every kernel.
using Kernel = py::call_guard<FollowTorchThreads, py::gil_scoped_release>;

Buffer view_tensor(py::handle tensor);

}  // namespace sparsecl

template <>
struct pybind11::detail::type_caster<sparsecl::Buffer> {
  PYBIND11_TYPE_CASTER(sparsecl::Buffer, const_name("torch.Tensor | None"));

  bool load(handle source, bool) {
    if (!source.is_none()) value = sparsecl::view_tensor(source);
    return true;
  }
};
