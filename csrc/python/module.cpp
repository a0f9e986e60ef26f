// The Python module: what the CPU runs, and turning tensors into buffers.
#include <sys/mman.h>
#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <array>
#include <vector>

#include "binding.h"

namespace sparsecl {
namespace {

// What is read from torch on every call, looked up once.
struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object get_num_threads = module.attr("get_num_threads");
  py::str data_ptr{"data_ptr"}, numel{"numel"}, dtype{"dtype"}, is_cpu{"is_cpu"};
  py::str is_contiguous{"is_contiguous"};
  std::array<py::object, 8> dtypes{// in the order of DType
                                   module.attr("float32"), module.attr("bfloat16"), module.attr("float16"),
                                   module.attr("bool"),    module.attr("uint8"),    module.attr("int16"),
                                   module.attr("int32"),   module.attr("int64")};
};
const Torch* torch;  // never freed: it would outlive the interpreter

py::object call(py::handle self, py::handle method) {
  PyObject* result = PyObject_CallMethodNoArgs(self.ptr(), method.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"baseline"};
#ifdef __x86_64__
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")))
    return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    names.push_back("avx512");
#endif
  return names;
}

// The further builds of the int8 kernels that this CPU runs, and "amx_int8", which is left to a library.
std::vector<std::string> int8_extensions() {
  std::vector<std::string> names;
#ifdef __x86_64__
  const size_t general = instruction_sets().size();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  if (general > 1 && eax >> 4 & 1) names.push_back("avx_vnni");
  if (general > 2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi2"))
    names.push_back("avx512_vnni");
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  if (general > 2 && edx >> 25 & 1) names.push_back("amx_int8");
#elif defined(HWCAP_ASIMDDP)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.push_back("dotprod");
#endif
  return names;
}

}  // namespace

void follow_torch_threads() { torch->get_num_threads(); }

void expect_writes([[maybe_unused]] void* address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(address), first = (start + kHugePage - 1) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) & -kHugePage, MADV_HUGEPAGE);
#endif
}

Buffer view_tensor(py::handle tensor) {
  require(tensor.attr(torch->is_cpu).ptr() == Py_True, "the C++ kernels take CPU tensors only");
  require(call(tensor, torch->is_contiguous).ptr() == Py_True,
          "the C++ kernels take contiguous tensors only");
  const py::object dtype = tensor.attr(torch->dtype);
  const auto known = std::find_if(torch->dtypes.begin(), torch->dtypes.end(),
                                  [&](const py::object& candidate) { return candidate.is(dtype); });
  if (known == torch->dtypes.end())
    throw py::type_error("no C++ kernel takes " + std::string(py::str(dtype)));
  const Buffer buffer{PyLong_AsVoidPtr(call(tensor, torch->data_ptr).ptr()),
                      call(tensor, torch->numel).cast<i64>(), DType(known - torch->dtypes.begin()), true};
  require(buffer.address || !buffer.size, "a kernel got a tensor that has no memory");
  return buffer;
}

static void fill(py::module_& module) {
  torch = new Torch;
  module.def("instruction_sets", instruction_sets, "The instruction sets that this CPU runs, best last.");
  module.def("int8_extensions", int8_extensions, "Its instructions for products of bytes.");
  bind_kernels(module);
}

}  // namespace sparsecl

// Each module holds this same object file, and Python calls only the entry point of the module's own name.
PYBIND11_MODULE(_cpu_baseline, module) { sparsecl::fill(module); }
PYBIND11_MODULE(_cpu_avx2, module) { sparsecl::fill(module); }
PYBIND11_MODULE(_cpu_avx512, module) { sparsecl::fill(module); }
PYBIND11_MODULE(_cpu_avx_vnni, module) { sparsecl::fill(module); }
PYBIND11_MODULE(_cpu_avx512_vnni, module) { sparsecl::fill(module); }
PYBIND11_MODULE(_cpu_dotprod, module) { sparsecl::fill(module); }
