// Hands a plain function to Python without including pybind11, which takes longer to compile than most
// kernels do. python/kernels.cpp binds them all.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <typeinfo>
#include <utility>
#include <variant>
#include <vector>

#include "buffer.h"

namespace sparsecl {

// An object that Python keeps and hands back, such as a plan. Python sees its `nbytes()` and `nnz()`, if any.
struct Opaque {
  std::shared_ptr<void> object;
  const std::type_info* type = nullptr;  // its address differs in each module, so no other build takes it
  i64 (*nbytes)(void*) = nullptr;
  i64 nnz = 0;

  template <class T, class... Arguments>
  static Opaque make(Arguments&&... arguments) {
    const auto object = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    return {object, &typeid(T), [](void* it) { return nbytes_of(static_cast<T*>(it)); },
            nnz_of(object.get())};
  }

  template <class T>
  static Opaque of(T value) {
    return make<T>(std::move(value));
  }

  template <class T>
  T& as() const {
    require(type == &typeid(T), "a kernel got an object of the wrong kind");
    return *static_cast<T*>(object.get());
  }

 private:
  template <class T>
  static auto nbytes_of(T* it) -> decltype(i64(it->nbytes())) {
    return it->nbytes();
  }
  static i64 nbytes_of(...) { return 0; }

  template <class T>
  static auto nnz_of(T* it) -> decltype(i64(it->nnz())) {
    return it->nnz();
  }
  static i64 nnz_of(...) { return 0; }
};

// A static instance adds a kernel to the module. It runs on torch's threads, without the GIL.
class Exported {
 public:
  // A kernel takes any other class by reference, from an Opaque.
  using Argument =
      std::variant<bool, int, i64, float, double, Buffer, std::array<i64, 2>, std::array<i64, 3>,
                   std::array<i64, 5>, std::vector<i64>, std::vector<float>, std::vector<Buffer>, Opaque>;
  using Result = std::variant<std::monostate, bool, i64, float, double, std::vector<i64>,
                              std::vector<std::string>, Opaque>;

  template <class Returned, class... Parameters>
  Exported(const char* name, Returned (*kernel)(Parameters...))
      : name(name),
        blank_arguments{blank_argument<Parameters>...},
        blank_result([] { return result_of([] { return Returned(); }); }),
        kernel_(reinterpret_cast<Erased>(kernel)),
        run_([](Erased erased, Argument* arguments) {
          return call(reinterpret_cast<Returned (*)(Parameters...)>(erased), arguments,
                      std::index_sequence_for<Parameters...>());
        }) {
    enlist();
  }

  Result run(Argument* arguments) const { return run_(kernel_, arguments); }

  const char* const name;
  // Empty values of the kernel's types.
  const std::vector<Argument (*)()> blank_arguments;
  Result (*const blank_result)();

 private:
  using Erased = void (*)();

  template <class T>
  static constexpr bool kIsOpaque = std::is_reference_v<T> && !std::is_constructible_v<Argument, T>;

  template <class T>
  static Argument blank_argument() {
    if constexpr (kIsOpaque<T>)
      return Opaque{};
    else
      return Argument(std::in_place_type<std::decay_t<T>>);
  }

  template <class T>
  static auto& unpack(Argument& argument) {
    if constexpr (kIsOpaque<T>)
      return std::get<Opaque>(argument).template as<std::decay_t<T>>();
    else
      return std::get<std::decay_t<T>>(argument);
  }

  template <class Body>
  static Result result_of(Body body) {
    if constexpr (std::is_void_v<decltype(body())>)
      return body(), Result();
    else
      return Result(std::in_place_type<decltype(body())>, body());
  }

  template <class Returned, class... Parameters, size_t... kIndex>
  static Result call(Returned (*kernel)(Parameters...), Argument* arguments, std::index_sequence<kIndex...>) {
    return result_of([=] { return kernel(unpack<Parameters>(arguments[kIndex])...); });
  }

  void enlist() const;

  const Erased kernel_;
  Result (*const run_)(Erased, Argument*);
};

}  // namespace sparsecl
