// Builds the tiles of a pattern or of its transpose, in time and memory that grow with its entries.
#include "tiles.h"

#include <numeric>

#include "exported.h"
#include "machine.h"

namespace sparsecl::sparse {
namespace {

// A validated copy of a pattern. `source` is set in a transpose: where each entry was in the original.
struct Matrix {
  i64 rows, columns;
  std::vector<i64> offset;
  Array<int32_t> column;
  Array<uint32_t> source;

  i64 nnz() const { return offset.back(); }
  i64 length(i64 row) const { return offset[row + 1] - offset[row]; }
};

Matrix validated(const Csr& csr) {
  Matrix matrix{csr.rows, csr.columns, std::vector<i64>(csr.rows + 1), new_array<int32_t>(csr.nnz), nullptr};
  csr.for_each_row(1, [&](i64 row, Range entries, const auto* col) {
    std::copy(col + entries.begin, col + entries.end, matrix.column.get() + entries.begin);
    csr.check_row(entries, matrix.column.get());
    matrix.offset[row + 1] = entries.end;
  });
  return matrix;
}

Matrix transpose_of(const Matrix& matrix) {
  const i64 nnz = matrix.nnz(), columns = matrix.columns;
  require(nnz <= UINT32_MAX, "gradients on the CPU take a pattern of at most 2**32 - 1 entries");
  Matrix transpose{columns, matrix.rows, std::vector<i64>(columns + 1), new_array<int32_t>(nnz),
                   new_array<uint32_t>(nnz)};
  const i64 parts = part_count(nnz, std::max(kEntriesPerThread, columns));
  const auto rows_of = [&](i64 part) {
    return balanced_share(matrix.rows, part, parts, [&](i64 row) { return matrix.offset[row]; });
  };
  std::vector<uint32_t> cursors(parts * columns);
  parallel_parts(parts, [&](i64 part) {
    const Range rows = rows_of(part);
    uint32_t* count = cursors.data() + part * columns;
    for (i64 e = matrix.offset[rows.begin]; e < matrix.offset[rows.end]; e++) count[matrix.column[e]]++;
  });
  for (i64 column = 0, next = 0; column < columns; column++) {
    for (i64 part = 0; part < parts; part++) next += std::exchange(cursors[part * columns + column], next);
    transpose.offset[column + 1] = next;
  }
  parallel_parts(parts, [&](i64 part) {
    const Range rows = rows_of(part);
    uint32_t* cursor = cursors.data() + part * columns;
    for (i64 row = rows.begin; row < rows.end; row++)
      for (i64 e = matrix.offset[row]; e < matrix.offset[row + 1]; e++) {
        const uint32_t to = cursor[matrix.column[e]]++;
        transpose.column[to] = row;
        transpose.source[to] = e;
      }
  });
  return transpose;
}

// Among the rows that hold anything.
double density_of(const Matrix& matrix) {
  i64 filled_rows = 0;
  for (i64 row = 0; row < matrix.rows; row++) filled_rows += matrix.length(row) > 0;
  return (matrix.nnz() + 1.0) / (filled_rows * matrix.columns + 1.0);
}

// A segment pays for loading and storing its sums. Where narrow tiles would leave it only a few entries, it
// is cheaper to read the panel from the second-level cache.
i64 tile_width(i64 columns, double density) {
  const i64 cached = level1_cache_bytes() * 2 / 3 / (kPanelVectors * sizeof(Floats));
  const double entries = density * cached;
  const i64 ideal = entries >= 24  ? cached
                    : entries >= 8 ? 3 * cached / 2
                    : entries >= 4 ? 2 * cached
                                   : i64(std::clamp(16 / density, 16.0 * cached, 32768.0));
  i64 tiles = std::max<i64>(1, (columns + ideal * 7 / 8) / ideal);
  if (ideal <= kNarrowTile || density * kNarrowTile >= 16)
    tiles = std::max(tiles, ceil_div(columns, kNarrowTile));
  return round_up(std::max<i64>(1, ceil_div(columns, tiles)), kLanes);
}

// A multiple of the thread count, equal in work, since really pruned layers have very unequal rows.
std::vector<Band> cut_bands(const Matrix& matrix) {
  constexpr i64 kUsualRows = 512, kMostRows = 1024;
  const i64 groups = ceil_div(matrix.rows, kLanes);
  const i64 count = std::min(round_up(ceil_div(matrix.rows, kUsualRows), thread_count()), groups);
  const auto row_of = [&](i64 group) { return std::min(group * kLanes, matrix.rows); };
  const auto cost_before = [&](i64 group) {
    return matrix.offset[row_of(group)] + row_of(group) * kEntriesPerTransposedRow;
  };
  std::vector<Band> bands;
  for (i64 index = 0; index < count; index++) {
    const Range mine = balanced_share(groups, index, count, cost_before);
    for (i64 group = mine.begin; group < mine.end; group += kMostRows / kLanes) {
      const Range rows{row_of(group), row_of(std::min(mine.end, group + kMostRows / kLanes))};
      bands.push_back({rows, {matrix.offset[rows.begin], matrix.offset[rows.end]}, {}, {}, {}});
      require(bands.back().entries.size() <= UINT32_MAX, "1,024 rows may hold at most 2**32 - 1 entries");
    }
  }
  return bands;
}

bool starts_row_group(const Matrix& matrix, i64 row) {
  if (row % kGroupRows || row + kGroupRows > matrix.rows) return false;
  const int32_t* first = matrix.column.get() + matrix.offset[row];
  const i64 length = matrix.length(row);
  for (i64 member = 1; member < kGroupRows; member++)
    if (matrix.length(row + member) != length || !std::equal(first, first + length, first + member * length))
      return false;
  return true;
}

// A segment, or the first of a row group, before sorting.
struct Piece {
  Segment segment;
  uint32_t tile : 31, single : 1;
};

template <class Key>
std::vector<Piece> counting_sorted(const std::vector<Piece>& pieces, i64 keys, Key key) {
  std::vector<i64> next(keys + 1);
  for (const Piece& piece : pieces) next[key(piece) + 1]++;
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Piece> sorted(pieces.size());
  for (const Piece& piece : pieces) sorted[next[key(piece)]++] = piece;
  return sorted;
}

// By tile, row groups first, then by length.
std::vector<Piece> sorted_pieces(const Matrix& matrix, const Band& band, i64 width, bool with_row_groups) {
  std::vector<Piece> pieces;
  const int32_t* column = matrix.column.get();
  i64 longest = 0;
  for (i64 row = band.rows.begin; row < band.rows.end;) {
    const bool single = !(with_row_groups && starts_row_group(matrix, row));
    for (i64 e = matrix.offset[row], end = matrix.offset[row + 1]; e < end;) {
      const uint32_t tile = uint32_t(column[e]) / uint32_t(width);
      const Ints last = splat(int32_t(std::min((tile + 1) * width, matrix.columns) - 1));
      i64 stop = e;
      for (int inside = kLanes; inside == kLanes; stop += inside)
        inside = __builtin_popcount(~greater_bits(load(column + stop, end - stop), last) &
                                    first_lanes(end - stop));
      pieces.push_back(
          {{uint32_t(e - band.entries.begin), uint16_t(row - band.rows.begin), uint16_t(stop - e)},
           tile,
           single});
      longest = std::max(longest, stop - e);
      e = stop;
    }
    row += single ? 1 : kGroupRows;
  }
  pieces = counting_sorted(pieces, longest + 1,
                           [&](const Piece& piece) { return longest - piece.segment.length; });
  return counting_sorted(pieces, 2 * ceil_div(matrix.columns, width),
                         [](const Piece& piece) { return 2 * i64(piece.tile) + piece.single; });
}

void find_late_rows(Band& band) {
  std::vector<bool> early(band.rows.size());
  const Tile first = band.tiles.empty() ? Tile{} : band.tiles[0];
  for (i64 index = 0; index < first.row_groups * kGroupRows + first.singles; index++)
    early[band.segments[index].row] = true;
  for (i64 row = 0; row < band.rows.size(); row++)
    if (!early[row]) band.late_rows.push_back(row);
}

template <class Index>
void fill_band(const Matrix& matrix, Band& band, Tiles& tiles) {
  Index* const column = reinterpret_cast<Index*>(tiles.column.get());
  const i64 width = tiles.width;
  const std::vector<Piece> pieces = sorted_pieces(matrix, band, width, tiles.has_row_groups);
  i64 count = kLookAhead;
  for (const Piece& piece : pieces) count += piece.single ? 1 : kGroupRows;
  band.segments.reserve(count);
  i64 next = band.entries.begin;
  for (const Piece& piece : pieces) {
    const int32_t first_column = piece.tile * width;
    if (band.tiles.empty() || band.tiles.back().first_column != first_column)
      band.tiles.push_back({first_column, 0, 0});
    (piece.single ? band.tiles.back().singles : band.tiles.back().row_groups)++;
    Segment segment = piece.segment;
    const i64 length = segment.length, row_length = matrix.length(band.rows.begin + segment.row);
    for (i64 member = 0; member < (piece.single ? 1 : kGroupRows); member++, segment.row++, next += length) {
      const i64 start = piece.segment.start + member * row_length, from = band.entries.begin + start;
      std::transform(&matrix.column[from], &matrix.column[from] + length, column + next,
                     [=](int32_t each) { return each - first_column; });
      if (matrix.source) std::copy_n(&matrix.source[from], length, &tiles.source[next]);
      segment.start = matrix.source ? next - band.entries.begin : start;
      band.segments.push_back(segment);
    }
  }
  band.segments.resize(count);
  find_late_rows(band);
}

}  // namespace

Tiles::Tiles(Buffer crow, Buffer col, i64 pattern_columns, bool transposed) {
  Matrix matrix = validated(Csr(crow, col, pattern_columns));
  if (transposed) matrix = transpose_of(matrix);
  rows = matrix.rows, columns = matrix.columns, nnz = matrix.nnz();
  if (transposed) source = new_array<uint32_t>(nnz);
  bands = cut_bands(matrix);
  // Row groups have no registers for the widest panels, so a few chance ones are not worth having.
  i64 grouped = 0;
  for (i64 row = 0; row < rows; row += kGroupRows)
    if (starts_row_group(matrix, row)) grouped += kGroupRows * matrix.length(row);
  has_row_groups = 4 * grouped > nnz;
  width = tile_width(columns, density_of(matrix));
  column = new_array<uint8_t>(nnz * index_bytes() + sizeof(uint64_t));
  const auto fill = index_bytes() == 1 ? fill_band<uint8_t> : fill_band<uint16_t>;
  parallel_for(bands.size(), nnz < kEntriesPerThread ? bands.size() : 1, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; index++) fill(matrix, bands[index], *this);
  });
  for (const Band& band : bands) tallest_band = std::max(tallest_band, band.rows.size());
  for (i64 row = 0; row < rows; row++)
    longest_segment = std::max(longest_segment, std::min(width, matrix.length(row)));
}

i64 Tiles::nbytes() const {
  i64 total = nnz * (index_bytes() + (source ? sizeof(uint32_t) : 0));
  for (const Band& band : bands)
    total += sizeof band + band.tiles.capacity() * sizeof(Tile) + band.segments.capacity() * sizeof(Segment) +
             band.late_rows.capacity() * sizeof(uint16_t);
  return total;
}

namespace {

Opaque tiles_of_pattern(Buffer crow, Buffer col, i64 columns, bool transposed) {
  return Opaque::make<Tiles>(crow, col, columns, transposed);
}

const Exported exported[] = {
    {"tiles_of_pattern", tiles_of_pattern},
};

}  // namespace
}  // namespace sparsecl::sparse
