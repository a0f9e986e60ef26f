// A checked view of a tensor's memory, so that the extension need not link against torch.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace sparsecl {

using i64 = int64_t;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

enum class DType { kFloat32, kBFloat16, kFloat16, kBool, kUInt8, kInt16, kInt32, kInt64 };

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, float>) return DType::kFloat32;
  if constexpr (std::is_same_v<T, BFloat16>) return DType::kBFloat16;
  if constexpr (std::is_same_v<T, Float16>) return DType::kFloat16;
  if constexpr (std::is_same_v<T, bool>) return DType::kBool;
  // Integers are told by their size: torch stores words of bits as signed.
  return sizeof(T) == 1   ? DType::kUInt8
         : sizeof(T) == 2 ? DType::kInt16
         : sizeof(T) == 4 ? DType::kInt32
                          : DType::kInt64;
}

// Raises ValueError in Python. For IndexError, throw std::out_of_range.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Asks for huge pages. Faulting in a large new output 4 KB at a time takes longer than most kernels do.
void expect_writes(void* address, size_t bytes);

// A contiguous CPU tensor, or None.
struct Buffer {
  void* address = nullptr;
  i64 size = 0;
  DType dtype = DType::kFloat32;
  bool present = false;

  // The elements, of which there must be exactly `count`. Ask for a const T unless you will write.
  template <class T>
  T* as(i64 count) const {
    require(present && dtype == dtype_of<std::remove_const_t<T>>(),
            "a kernel got a tensor of the wrong dtype");
    if (size != count)
      throw std::invalid_argument("a kernel expected " + std::to_string(count) + " elements and got " +
                                  std::to_string(size));
    if constexpr (!std::is_const_v<T>) expect_writes(address, size * sizeof(T));
    return static_cast<T*>(address);
  }

  template <class T>
  T* as_optional(i64 count) const {
    return present ? as<T>(count) : nullptr;
  }
};

// Calls `body` with a value of the buffer's element type.
template <class Body>
auto with_float_type(const Buffer& buffer, Body&& body) {
  if (buffer.dtype == DType::kBFloat16) return body(BFloat16{});
  if (buffer.dtype == DType::kFloat16) return body(Float16{});
  return body(float{});
}

constexpr i64 ceil_div(i64 count, i64 step) { return (count + step - 1) / step; }
constexpr i64 round_up(i64 count, i64 step) { return ceil_div(count, step) * step; }

}  // namespace sparsecl
