// Binds every `Exported` kernel, so that pybind11 is compiled once for all of them.
#include "binding.h"
#include "exported.h"

namespace sparsecl {
namespace {

std::vector<const Exported*>& all_exported() {
  static std::vector<const Exported*> all;
  return all;
}

template <class T>
bool load(py::handle source, T& value) {
  py::detail::make_caster<T> caster;
  if (!caster.load(source, true)) return false;
  value = py::detail::cast_op<T>(std::move(caster));
  return true;
}

bool load(py::handle source, Opaque& object) {
  if (!py::isinstance<Opaque>(source)) return false;
  object = source.cast<const Opaque&>();
  return true;
}

py::object call(const Exported& exported, const py::args& given) {
  const size_t count = exported.blank_arguments.size();
  if (given.size() != count)
    throw py::type_error(std::string(exported.name) + " takes " + std::to_string(count) + " arguments");
  std::vector<Exported::Argument> arguments;
  arguments.reserve(count);
  for (size_t i = 0; i < count; i++) {
    arguments.push_back(exported.blank_arguments[i]());
    if (!std::visit([&](auto& argument) { return load(given[i], argument); }, arguments[i]))
      throw py::type_error(std::string(exported.name) + " cannot take " + std::string(py::repr(given[i])));
  }
  return py::cast([&] {
    follow_torch_threads();
    const py::gil_scoped_release released;
    return exported.run(arguments.data());
  }());
}

std::string annotation(std::monostate) { return "None"; }
std::string annotation(bool) { return "bool"; }
std::string annotation(int) { return "int"; }
std::string annotation(i64) { return "int"; }
std::string annotation(double) { return "float"; }
std::string annotation(Buffer) { return "torch.Tensor | None"; }
std::string annotation(const Opaque&) { return "Opaque"; }
std::string annotation(const std::string&) { return "str"; }
template <class Sequence, class Element = typename Sequence::value_type>
std::string annotation(const Sequence&) {
  return "collections.abc.Sequence[" + annotation(Element()) + "]";
}

// As pybind11 would write it. The stub is made from it.
std::string signature(const Exported& exported) {
  const auto annotate = [](const auto& blank) { return annotation(blank); };
  std::string text = std::string(exported.name) + "(";
  for (size_t i = 0; i < exported.blank_arguments.size(); i++)
    text += (i ? ", arg" : "arg") + std::to_string(i) + ": " +
            std::visit(annotate, exported.blank_arguments[i]());
  return text + ") -> " + std::visit(annotate, exported.blank_result());
}

}  // namespace

void bind_kernels(py::module_& module) {
  py::class_<Opaque>(module, "Opaque", py::module_local())
      .def_readonly("nnz", &Opaque::nnz)
      .def_property_readonly("nbytes", [](const Opaque& it) { return it.nbytes(it.object.get()); });
  py::options options;
  options.disable_function_signatures();
  for (const Exported* each : all_exported())
    module.def(
        each->name, [each](const py::args& given) { return call(*each, given); }, signature(*each).c_str());
}

void Exported::enlist() const { all_exported().push_back(this); }

}  // namespace sparsecl
