// The two ends of a linear product whose sums a library makes, from signed levels.
#include "product.h"

namespace sparsecl::int8 {
namespace {

constexpr int kToSigned = -128 - kLowestLevel;

void int8_quantize(Buffer x, Buffer input_scales, int norm_kind, Buffer norm_weight, Buffer norm_bias,
                   float eps, Buffer levels, Buffer zeros, Buffer steps) {
  const i64 samples = steps.size, width = samples ? x.size / samples : 0;
  require(width > 0, "int8_quantize needs samples and columns");
  const Norm norm = checked_norm(norm_kind, norm_weight, norm_bias, eps, width);
  const float *from = x.as<const float>(samples * width),
              *scales = input_scales.as_optional<const float>(width);
  uint8_t* to = levels.as<uint8_t>(samples * width);
  int32_t* zero = zeros.as<int32_t>(samples);
  float* step = steps.as<float>(samples);
  share(ceil_div(samples, kGroup), samples * width / 4, [&](i64 begin, i64 end) {
    for (i64 first = begin * kGroup; first < end * kGroup; first += kGroup) {
      Levels group(std::min<i64>(kGroup, samples - first), width);
      group.quantize_rows(from + first * width, width, width, norm, scales);
      store(zero + first, group.grids[0].zero + kToSigned, group.samples);
      store(step + first, group.grids[0].step, group.samples);
      for (i64 s = 0; s < group.samples; s++)
        for (i64 i = 0; i < width; i += kBytes) {
          const Bytes bytes = group.group(0)[i / kBytes * kGroup + s] + uint8_t(kToSigned);
          uint8_t* at = to + (first + s) * width + i;
          i + kBytes <= width ? std::memcpy(at, &bytes, kBytes) : std::memcpy(at, &bytes, width - i);
        }
    }
  });
}

void int8_dequantize(Buffer sums, Buffer zeros, Buffer steps, Buffer row_sums, Buffer residual, Buffer scales,
                     Buffer bias, int activation, int norm_kind, Buffer norm_weight, Buffer norm_bias,
                     float eps, Buffer out) {
  const i64 samples = steps.size, rows = scales.size, size = samples * rows;
  require(rows > 0 && out.size / rows == samples, "int8_dequantize needs an output for each sum");
  const Norm norm = checked_norm(norm_kind, norm_weight, norm_bias, eps, rows);
  const uint32_t *from = sums.as<const uint32_t>(size), *zero = zeros.as<const uint32_t>(samples);
  const uint32_t* totals = row_sums.as<const uint32_t>(rows);
  const float* step = steps.as<const float>(samples);
  const Epilogue<float> epilogue{out.as<float>(size),
                                 rows,
                                 bias.as_optional<const float>(rows),
                                 residual.as_optional<const float>(size),
                                 checked_activation(activation),
                                 scales.as<const float>(rows)};
  share(samples, size / 4, [&](i64 begin, i64 end) {
    const Scratch<Floats> row(ceil_div(rows, kLanes));
    for (i64 s = begin; s < end; s++) {
      for (i64 r = 0; r < rows; r += kLanes)
        row[r / kLanes] =
            to_floats((Ints)(load(from + s * rows + r, rows - r) - load(totals + r, rows - r) * zero[s])) *
            step[s];
      epilogue.store_row(row.data(), s, 0, rows);
      if (norm.kind) norm.apply(epilogue.out + s * rows, epilogue.out + s * rows, rows);
    }
  });
}

const Exported exported[] = {{"int8_quantize", int8_quantize}, {"int8_dequantize", int8_dequantize}};

}  // namespace
}  // namespace sparsecl::int8
