// Prefetching. The microkernels leave the memory bus idle, and the stages between them would wait for it.
#pragma once

#include "epilogue.h"
#include "plan.h"

namespace sparsecl::int8 {

constexpr int kLineBytes = 64;
constexpr int kWeightsAhead = 2048;  // bytes: main memory's latency, at the rate that steps are read

// Tensors that are smaller, all told, tend to be in the last cache, and fetching them costs more than it
// saves.
inline bool outgrow_cache(const Buffer& x, const Buffer& residual, const Buffer& out) {
  return (x.size + residual.size + out.size) * sizeof(float) > 6 << 20;
}

// A run of `width` floats from each sample of a panel.
struct Runs {
  const float* first = nullptr;
  i64 stride = 0, width = 0;
};

// What to fetch during one band: the next band's outputs and residual, and a share of the next panel's
// inputs.
class Lookahead {
 public:
  Lookahead() = default;

  // The band is one of those from `begin` to `end` that a thread has. Without `inputs`, nothing is fetched.
  Lookahead(const Plan& plan, i64 band, i64 begin, i64 end, i64 samples, const Epilogue<float>& epilogue,
            Runs inputs)
      : samples_(inputs.first ? samples : 0) {
    const bool last = band + 1 == end;
    const i64 next = last ? begin : band + 1, at = (last ? samples * plan.rows : 0) + next * kBand;
    const i64 share = round_up(ceil_div(inputs.width, end - begin), kLineBytes / 4),
              skipped = (band - begin) * share;
    for (const float* each : {const_cast<const float*>(epilogue.out), epilogue.residual})
      if (each) runs_[count_++] = {each + at, plan.rows, plan.rows_in(next)};
    if (inputs.first)
      runs_[count_++] = {inputs.first + skipped, inputs.stride, std::min(share, inputs.width - skipped)};
  }

  // Fetches the runs of that many more samples.
  SPARSECL_INLINE void advance(i64 samples) {
    for (; samples && samples_; samples--, samples_--)
      for (Runs* run = runs_; run < runs_ + count_; run->first += run->stride, run++)
        for (i64 i = 0; i < run->width; i += kLineBytes / 4) __builtin_prefetch(run->first + i, 0, 2);
  }

 private:
  Runs runs_[3];
  i64 count_ = 0, samples_ = 0;
};

}  // namespace sparsecl::int8
