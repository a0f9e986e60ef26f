// Hands a plain function to Python without including pybind11, which takes longer to compile than most
// kernels do. exported.cpp binds them all. For a class, or a type that is not listed here, use binding.h.
#pragma once

#include <array>
#include <memory>
#include <typeinfo>
#include <utility>
#include <variant>
#include <vector>

#include "buffer.h"

namespace sparsecl {

// An object that Python only keeps and hands back, so that its class needs no binding.
struct Opaque {
  std::shared_ptr<const void> object;
  const std::type_info* type = nullptr;

  template <class T>
  static Opaque of(T value) {
    return {std::make_shared<T>(std::move(value)), &typeid(T)};
  }

  template <class T>
  const T& as() const {
    require(type == &typeid(T), "a kernel got an object of the wrong kind");
    return *static_cast<const T*>(object.get());
  }
};

// A static instance adds a kernel to the module. It runs on torch's threads, without the GIL.
class Exported {
 public:
  // An object of a class that binding.h has exported. A kernel takes it by reference.
  struct Instance {
    const std::type_info* type;
    void* address;
  };
  using Argument = std::variant<bool, int, i64, float, double, Buffer, std::array<i64, 3>, std::array<i64, 5>,
                                std::vector<i64>, std::vector<float>, std::vector<Buffer>, Opaque, Instance>;
  using Result = std::variant<std::monostate, bool, i64, float, double, std::vector<i64>, Opaque>;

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
  static constexpr bool kIsInstance = std::is_reference_v<T> && !std::is_constructible_v<Argument, T>;

  template <class T>
  static Argument blank_argument() {
    if constexpr (kIsInstance<T>)
      return Instance{&typeid(T), nullptr};
    else
      return Argument(std::in_place_type<std::decay_t<T>>);
  }

  template <class T>
  static auto& unpack(Argument& argument) {
    if constexpr (kIsInstance<T>)
      return *static_cast<std::decay_t<T>*>(std::get<Instance>(argument).address);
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
