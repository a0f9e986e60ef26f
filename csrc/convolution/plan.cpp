#include "plan.h"

#include <limits>
#include <numeric>

#include "sparse/machine.h"

namespace sparsecl::convolution {
namespace {

constexpr i64 kMostOffsets = 1 << 16;
constexpr i64 kMostCached = 64 << 10;  // bytes; larger slices would overflow the offsets
constexpr size_t kPlansKept = 4;

template <class Column>
void list_segments(const Weight& weight, const i64* crow, const Column* col, Plan& plan) {
  const i64 slice_columns = plan.slice_channels * plan.stencil.taps();
  const i64 columns = weight.channels * plan.stencil.taps();
  std::vector<uint16_t> offset_of(slice_columns);
  for (i64 c = 0, taps = plan.stencil.taps(); c < slice_columns; c++)
    offset_of[c] = c / taps * plan.stencil.channel_vectors() + plan.stencil.tap_offset(c % taps);

  std::vector<Segment> unsorted(kBlockRows);
  std::vector<int32_t> places;
  uint16_t* offset = plan.offsets.data();
  for (i64 group = 0; group < weight.groups; group++)
    for (i64 top = 0; top < weight.rows; top += kBlockRows) {
      const i64* bounds = crow + group * weight.rows + top;
      const i64 rows = std::min(kBlockRows, weight.rows - top);
      for (i64 row = 0; row < rows; row++) unsorted[row] = {int32_t(bounds[row]), uint16_t(row), 0};

      for (i64 left = 0; left < columns; left += slice_columns) {
        const i64 right = std::min(columns, left + slice_columns);
        i64 longest = 0;
        for (i64 row = 0; row < rows; row++) {
          Segment& segment = unsorted[row];
          i64 end = segment.start += segment.length;
          for (i64 last = left - 1; end < bounds[row + 1] && last < col[end] && col[end] < right;)
            last = col[end++];
          segment.length = end - segment.start;
          longest = std::max<i64>(longest, segment.length);
          if (right == columns && end != bounds[row + 1])
            throw std::out_of_range("col must be strictly ascending in each row, and within the weight");
        }

        // A counting sort, longest first.
        places.assign(longest + 2, 0);
        for (i64 row = 0; row < rows; row++) places[longest - unsorted[row].length + 1]++;
        std::partial_sum(places.begin(), places.end(), places.begin());
        const i64 first = plan.segments.size(), kept = left ? places[longest] : rows;
        plan.starts.push_back({first, offset - plan.offsets.data()});
        plan.segments.resize(first + rows);
        for (i64 row = 0; row < rows; row++)
          plan.segments[first + places[longest - unsorted[row].length]++] = unsorted[row];
        plan.segments.resize(first + kept);
        for (i64 s = first; s < first + kept; s++)
          for (i64 j = 0; j < plan.segments[s].length; j++)
            *offset++ = offset_of[col[plan.segments[s].start + j] - left];
      }
    }
  plan.starts.push_back({i64(plan.segments.size()), weight.entries});
  plan.segments.resize(plan.segments.size() + Plan::kLookAhead);
  plan.segments.shrink_to_fit();
}

i64 slice_size(const Weight& weight, const Stencil& stencil) {
  // A very sparse weight does better from the second-level cache than in segments shorter than this.
  constexpr i64 kShortest = 6;
  const i64 vectors = stencil.channel_vectors();
  const i64 fitting =
      std::min(sparse::level1_cache_bytes(), kMostCached) * 3 / 4 / (vectors * sizeof(Floats));
  const double per_channel = double(weight.entries + 1) / (weight.groups * weight.rows * weight.channels);
  const i64 wanted = std::max(fitting, std::min<i64>(kShortest / per_channel, 8 * fitting));
  // Channels-last pixels are read a vector of channels at a time.
  const i64 unit = 2 * wanted < kLanes ? 1 : kLanes, size = std::max(unit, wanted / unit * unit);
  return std::min(weight.channels,
                  round_up(ceil_div(weight.channels, ceil_div(weight.channels, size)), unit));
}

}  // namespace

Plan::Plan(const Weight& weight, TileShape tile, Buffer crow, Buffer col)
    : stencil(weight.y, weight.x, tile),
      slice_channels(slice_size(weight, stencil)),
      slices(ceil_div(weight.channels, slice_channels)),
      blocks(ceil_div(weight.rows, kBlockRows)),
      offsets(weight.entries) {
  require(slice_channels * stencil.channel_vectors() < kMostOffsets, "the kernel is too large for a plan");
  const i64 rows = weight.groups * weight.rows;
  const auto copied = [=](const auto* first) { return std::vector<i64>(first, first + rows + 1); };
  const std::vector<i64> bounds = crow.dtype == DType::kInt64 ? copied(crow.as<const i64>(rows + 1))
                                                              : copied(crow.as<const int32_t>(rows + 1));
  if (bounds[0] != 0 || bounds[rows] != weight.entries || !std::is_sorted(bounds.begin(), bounds.end()))
    throw std::out_of_range("crow must rise from 0 to the length of col");
  if (col.dtype == DType::kInt16)
    list_segments(weight, bounds.data(), col.as<const int16_t>(weight.entries), *this);
  else
    list_segments(weight, bounds.data(), col.as<const int32_t>(weight.entries), *this);
}

Planner::Planner(const Weight& weight) : weight(weight) {
  constexpr i64 kLargest = std::numeric_limits<int32_t>::max();
  const auto within = [](i64 low, std::initializer_list<i64> sizes) {
    return low <= std::min(sizes) && std::max(sizes) <= kLargest;
  };
  for (const Axis& axis : {weight.y, weight.x})
    require(within(1, {axis.kernel, axis.stride, axis.dilation}) && within(0, {axis.padding}),
            "a convolution's kernel, stride and dilation must be positive, and its padding not negative");
  require(within(1, {weight.groups, weight.rows, weight.channels}) && within(0, {weight.entries}),
          "a convolution's groups and channels must be positive");
}

std::shared_ptr<const Plan> Planner::plan(TileShape tile, Buffer crow, Buffer col) {
  const std::lock_guard<std::mutex> held(lock_);
  for (const auto& plan : plans_)
    if (plan->stencil.tile.rows == tile.rows && plan->stencil.tile.strips == tile.strips) return plan;
  if (plans_.size() == kPlansKept) plans_.erase(plans_.begin());
  return plans_.emplace_back(std::make_shared<const Plan>(weight, tile, crow, col));
}

i64 Planner::nbytes() {
  const std::lock_guard<std::mutex> held(lock_);
  i64 total = 0;
  for (const auto& plan : plans_)
    total += plan->starts.size() * sizeof(Plan::Start) + plan->segments.size() * sizeof(Segment) +
             plan->offsets.size() * sizeof(uint16_t);
  return total;
}

}  // namespace sparsecl::convolution
