// Work sharing on torch's OpenMP pool, and scratch memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "buffer.h"

namespace sparsecl {

// One inside a part, since parts do not nest.
int thread_count();

void share_parts(i64 parts, void (*run)(void* body, i64 part), void* body);

// Calls `body(part)` for each of `parts` parts. An exception reaches the caller.
template <class Body>
void parallel_parts(i64 parts, Body&& body) {
  if (parts <= 1 || thread_count() == 1) {
    for (i64 part = 0; part < parts; part++) body(part);
    return;
  }
  auto* shared = &body;
  share_parts(
      parts, [](void* erased, i64 part) { (**static_cast<decltype(shared)*>(erased))(part); }, &shared);
}

// How many threads `count` items keep busy, when fewer than `grain` are not worth one.
inline i64 part_count(i64 count, i64 grain) {
  return std::clamp<i64>(count / std::max<i64>(grain, 1), 1, thread_count());
}

// Calls `body(begin, end)` on equal shares of [0, count).
template <class Body>
void parallel_for(i64 count, i64 grain, Body&& body) {
  if (count <= 0) return;
  const i64 parts = part_count(count, grain);
  parallel_parts(parts, [&](i64 part) { body(count * part / parts, count * (part + 1) / parts); });
}

// Uninitialised, cache-line-aligned memory for one scope. Each thread keeps its smaller blocks, because
// faulting in fresh pages can cost more than the kernel that uses them.
class ScratchBytes {
 public:
  explicit ScratchBytes(size_t bytes) {
    if (!spare().empty()) {
      block_ = std::move(spare().back());
      spare().pop_back();
    }
    if (block_.memory && block_.capacity >= bytes) return;
    block_.memory.reset();
    block_.capacity = (bytes / kPage + 1) * kPage;
    block_.memory.reset(std::aligned_alloc(kPage, block_.capacity));
    if (!block_.memory) throw std::bad_alloc();
  }
  ~ScratchBytes() {
    if (block_.capacity <= kLargestKept) spare().push_back(std::move(block_));
  }
  void* address() const { return block_.memory.get(); }

 private:
  static constexpr size_t kPage = 4096, kLargestKept = 8 << 20;
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  struct Block {
    std::unique_ptr<void, Free> memory;
    size_t capacity = 0;
  };
  static std::vector<Block>& spare() {
    static thread_local std::vector<Block> blocks;
    return blocks;
  }
  Block block_;
};

template <class T>
class Scratch {
 public:
  explicit Scratch(i64 count) : bytes_(count * sizeof(T)) {}
  T* data() const { return static_cast<T*>(bytes_.address()); }
  T& operator[](i64 index) const { return data()[index]; }

 private:
  ScratchBytes bytes_;
};

}  // namespace sparsecl
