// A batch's samples, in the order of their tasks.
#pragma once

#include <numeric>

#include "sparse/csr.h"

namespace sparsecl {

class SamplesByTask {
 public:
  struct Run {
    i64 task;
    sparse::Range samples;  // in `order`
  };

  // Each of `tasks` is that of an equal share of the batch. Without them, every sample has task 0.
  SamplesByTask(const Buffer& tasks, i64 masks, i64 batch) {
    const i64 count = tasks.present ? tasks.size : 1, first = 0;
    require(batch > 0 && count > 0 && batch % count == 0, "each task must have the same number of rows");
    const i64 *task_of = tasks.present ? tasks.as<const i64>(count) : &first, each = batch / count;
    std::vector<i64> next(masks + 1);
    for (i64 i = 0; i < count; i++) {
      if (task_of[i] < 0 || task_of[i] >= masks)
        throw std::out_of_range("tasks must be at least 0 and below " + std::to_string(masks) +
                                ", the number of masks; got " + std::to_string(task_of[i]));
      next[task_of[i] + 1] += each;
    }
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (i64 task = 0; task < masks; task++)
      if (next[task] < next[task + 1]) runs.push_back({task, {next[task], next[task + 1]}});
    if (runs.size() == 1) return;
    order_.resize(batch);
    for (i64 i = 0; i < count; i++)
      for (i64 sample = i * each; sample < (i + 1) * each; sample++) order_[next[task_of[i]]++] = sample;
  }

  // Null if the samples are in order as they are.
  const i64* order() const { return order_.empty() ? nullptr : order_.data(); }
  i64 sample(i64 place) const { return order_.empty() ? place : order_[place]; }

  std::vector<Run> runs;

 private:
  std::vector<i64> order_;
};

}  // namespace sparsecl
