// What the two files that speak to Python share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "buffer.h"

namespace sparsecl {

namespace py = pybind11;

// torch applies its thread count to a calling thread only when asked for it.
void follow_torch_threads();

Buffer view_tensor(py::handle tensor);

// Adds every `Exported` kernel.
void bind_kernels(py::module_& module);

}  // namespace sparsecl

template <>
struct pybind11::detail::type_caster<sparsecl::Buffer> {
  PYBIND11_TYPE_CASTER(sparsecl::Buffer, const_name("torch.Tensor | None"));

  bool load(handle source, bool) {
    if (!source.is_none()) value = sparsecl::view_tensor(source);
    return true;
  }
};
