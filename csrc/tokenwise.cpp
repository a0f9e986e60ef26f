// The steps around a transformer's products that treat each token alone: lookups, sums and norms.
#include "exported.h"
#include "int8/levels.h"
#include "parallel.h"

namespace sparsecl {
namespace {

constexpr i64 kGrain = 1 << 15;  // elements

void int8_embedding(Buffer ids, Buffer values, Buffer scales, Buffer column_scales, i64 width, Buffer out) {
  const i64 rows = scales.size, tokens = ids.size;
  require(width > 0 && values.size / width == rows && out.size / width == tokens,
          "an embedding's sizes disagree");
  const i64* chosen = ids.as<const i64>(tokens);
  const int8_t* table = values.as<const int8_t>(rows * width);
  const float *row_scale = scales.as<const float>(rows),
              *column_scale = column_scales.as_optional<const float>(width);
  float* result = out.as<float>(tokens * width);
  parallel_for(tokens, kGrain / width, [&](i64 begin, i64 end) {
    for (i64 token = begin; token < end; token++) {
      const i64 id = chosen[token], count = width;
      if (id < 0 || id >= rows)
        throw std::out_of_range("ids must be between 0 and " + std::to_string(rows - 1) + "; got " +
                                std::to_string(id));
      const int8_t* __restrict from = table + id * count;
      float* __restrict to = result + token * count;
      const float scale = row_scale[id];
      for (i64 i = 0; i < count; i++) to[i] = from[i] * scale;
      for (i64 i = 0; i < (column_scale ? count : 0); i++) to[i] *= column_scale[i];
    }
  });
}

// A term with fewer rows than the output is repeated.
void add_and_norm(std::vector<Buffer> terms, i64 width, bool centered, Buffer weight, Buffer bias, float eps,
                  Buffer out) {
  require(width > 0 && !terms.empty(), "a norm needs a term and a width");
  const i64 tokens = out.size / width;
  const int8::Norm norm{centered ? int8::Norm::kLayer : int8::Norm::kRootMeanSquare,
                        weight.as_optional<const float>(width), bias.as_optional<const float>(width), eps};
  std::vector<std::pair<const float*, i64>> sources;
  for (const Buffer& term : terms) {
    const i64 rows = term.size / width;
    require(rows > 0, "a norm's term is empty");
    sources.emplace_back(term.as<const float>(rows * width), rows);
  }
  float* result = out.as<float>(tokens * width);
  parallel_for(tokens, kGrain / width, [&](i64 begin, i64 end) {
    for (i64 token = begin; token < end; token++) {
      const auto row_of = [&](const auto& source) { return source.first + token % source.second * width; };
      const float* sum = row_of(sources[0]);
      float* to = result + token * width;
      for (size_t next = 1; next < sources.size(); next++, sum = to) {
        const float* term = row_of(sources[next]);
        for (i64 i = 0; i < width; i += kLanes)
          store(to + i, load(sum + i, width - i) + load(term + i, width - i), width - i);
      }
      norm.apply(sum, to, width);
    }
  });
}

const Exported exported[] = {{"int8_embedding", int8_embedding}, {"add_and_norm", add_and_norm}};

}  // namespace
}  // namespace sparsecl
