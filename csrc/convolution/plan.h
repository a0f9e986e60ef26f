// The weight's entries in the order that the kernels visit them. A plan holds indices only.
//
// The weight is cut into slices of input channels, whose panels fit the first-level cache together, and
// blocks of rows. A segment is one row's entries in one slice. Segments are listed by length, so that the end
// of each is predicted.
#pragma once

#include <memory>
#include <mutex>

#include "stencil.h"

namespace sparsecl::convolution {

constexpr i64 kBlockRows = 128;

struct Segment {
  int32_t start;  // in the values
  uint16_t row;   // in the block
  uint16_t length;
};

// The segments of one block and slice. Those of the first slice include the empty ones.
struct Cell {
  const Segment *begin, *end;
  const uint16_t* offsets;  // for each entry: the vector of the slice's panels where its tap starts
  i64 first_entry;
};

// Sizes are those of one group.
struct Weight {
  Axis y, x;
  i64 groups, rows, channels, entries;
};

struct Plan {
  static constexpr int kLookAhead = 8;  // segments that may be read past a cell's end

  Plan(const Weight& weight, TileShape tile, Buffer crow, Buffer col);

  Cell cell(i64 group, i64 block, i64 slice) const {
    const Start* start = &starts[(group * blocks + block) * slices + slice];
    return {&segments[start[0].segment], &segments[start[1].segment], offsets.data() + start->entry,
            start->entry};
  }

  struct Start {
    i64 segment, entry;
  };
  const Stencil stencil;
  const i64 slice_channels, slices, blocks;
  std::vector<Start> starts;
  std::vector<Segment> segments;
  std::vector<uint16_t> offsets;
};

// A weight, and its plans for the tile shapes that it was last used with.
class Planner {
 public:
  explicit Planner(const Weight& weight);

  std::shared_ptr<const Plan> plan(TileShape tile, Buffer crow, Buffer col);
  i64 nbytes();

  const Weight weight;

 private:
  std::mutex lock_;
  std::vector<std::shared_ptr<const Plan>> plans_;
};

}  // namespace sparsecl::convolution
