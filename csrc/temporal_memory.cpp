// A temporal memory's steps. An index from each cell to the segments that listen to it makes a step cost what
// its active cells touch, however much has been learned. ops/temporal_memory/reference.py defines the result.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <mutex>
#include <tuple>
#include <vector>

#include "exported.h"

namespace sparsecl {
namespace {

constexpr uint64_t kClockStride = 40503, kSegmentStride = 25717;

using List = std::vector<int32_t>;
using Tensors = std::vector<Buffer>;
using RuleValues = std::vector<float>;

struct Rules {
  int activation_threshold, matching_threshold, new_synapses;
  float initial, connected, increment, decrement, punishment, dead;
};

Rules rules_from(const RuleValues& v) {
  require(v.size() == 9, "a temporal memory has nine rules");
  const auto count = [](float value) { return int(std::fmin(std::fmax(value, 0), 1 << 30)); };
  return {count(v[0]), count(v[1]), count(v[2]), v[3], v[4], v[5], v[6], v[7], v[8]};
}

struct SegmentIndex {
  SegmentIndex(int32_t capacity, int32_t synapses, int32_t columns, int32_t per_column)
      : capacity(capacity),
        synapses(synapses),
        columns(columns),
        per_column(per_column),
        cells(i64(columns) * per_column) {
    require(std::min({capacity, synapses, columns, per_column}) > 0 && cells <= INT32_MAX,
            "a temporal memory needs positive sizes, and fewer than 2^31 cells");
  }

  const i64 capacity, synapses, columns, per_column, cells;
  std::vector<List> listeners;  // of each cell
  List loads;                   // how many segments each cell owns
  List overlaps;                // of each segment; all 0 between steps
  i64 clock = -1;               // that of the tensors, when the index last agreed with them
  std::mutex mutex;
};

// The places of the bytes that are not 0, which are few.
void list_set(const bool* flags, i64 count, List& out) {
  out.clear();
  for (i64 first = 0; first < count; first += 64) {
    uint64_t words[8] = {}, any = 0;
    if (count - first >= 64)
      std::memcpy(words, flags + first, 64);
    else
      any = 1;
    for (uint64_t word : words) any |= word;
    for (i64 i = first; any && i < std::min(count, first + 64); i++)
      if (reinterpret_cast<const uint8_t*>(flags)[i]) out.push_back(i);
  }
}

class Memory {
 public:
  Memory(SegmentIndex& index, const Tensors& tensors, const RuleValues& values)
      : lock(index.mutex),
        index(index),
        rules(rules_from(values)),
        presynaptic(state<int32_t>(tensors.at(0), index.capacity * index.synapses)),
        permanence(state<float>(tensors.at(1), index.capacity * index.synapses)),
        owner(state<int32_t>(tensors.at(2), index.capacity)),
        last_used(state<i64>(tensors.at(3), index.capacity)),
        clock(state<i64>(tensors.at(4), 2)[0]),
        used(state<i64>(tensors.at(4), 2)[1]),
        lots(state<int32_t>(tensors.at(5), index.cells)),
        active(state<bool>(tensors.at(6), index.cells)),
        winners(state<bool>(tensors.at(7), index.cells)) {
    require(0 <= clock && clock < INT64_MAX / 2 && 0 <= used && used <= index.capacity,
            "the memory's counters are damaged");
    if (index.clock != clock) build_index();
    list_set(active, index.cells, active_cells);
    list_set(winners, index.cells, winner_cells);
  }

  void mark_predictive(bool* out) {
    for (const Excited& each : excited())
      if (each.firing) out[each.cell] = true;
  }

  // Returns how many columns burst.
  i64 step(const bool* input, bool learn) {
    if (learn) index.clock = -1, clock++;  // an exception would leave the index behind
    list_set(input, index.columns, columns);
    const std::vector<Excited> segments = excited();
    std::vector<const Excited*> learners, mistaken;
    List next_active, next_winners, novices;
    i64 bursts = 0;
    auto each = segments.begin();
    const auto skip_to = [&](i64 column) {
      for (; each != segments.end() && each->cell < column * index.per_column; ++each)
        if (each->overlap >= rules.matching_threshold) mistaken.push_back(&*each);
    };
    for (const i64 column : columns) {
      skip_to(column);
      const size_t before = learners.size();
      const Excited* best = nullptr;
      for (; each != segments.end() && each->cell < (column + 1) * index.per_column; ++each) {
        if (each->firing) {
          learners.push_back(&*each);
          if (!next_active.empty() && next_active.back() == each->cell) continue;
          next_active.push_back(each->cell), next_winners.push_back(each->cell);
        } else if (each->overlap >= rules.matching_threshold && (!best || each->beats(*best))) {
          best = &*each;
        }
      }
      if (learners.size() > before) continue;
      bursts++;
      for (i64 cell = 0; cell < index.per_column; cell++)
        next_active.push_back(column * index.per_column + cell);
      if (best)
        learners.push_back(best);
      else
        novices.push_back(least_used(column));
      next_winners.push_back(best ? best->cell : novices.back());
    }
    skip_to(index.columns);

    if (learn) {
      for (const Excited* wrong : mistaken) adapt(wrong->segment, -rules.punishment, 0);
      for (const Excited* right : learners) {
        adapt(right->segment, rules.increment, -rules.decrement);
        last_used[right->segment] = clock;
        grow(right->segment, rules.new_synapses - right->overlap);
      }
      if (!winner_cells.empty()) give_segments(novices);
      index.clock = clock;
    }
    replace(active, active_cells, next_active);
    replace(winners, winner_cells, next_winners);
    return bursts;
  }

 private:
  struct Excited {
    int32_t cell, segment, overlap;
    bool firing;
    bool beats(const Excited& other) const {
      return std::pair(overlap, -segment) > std::pair(other.overlap, -other.segment);
    }
  };

  // Asking for a writable buffer would ask for huge pages on every call.
  template <class T>
  static T* state(const Buffer& buffer, i64 count) {
    return const_cast<T*>(buffer.as<const T>(count));
  }

  static void replace(bool* flags, List& cells, List& next) {
    for (const int32_t cell : cells) flags[cell] = false;
    for (const int32_t cell : next) flags[cell] = true;
    cells.swap(next);
  }

  bool is_cell(i64 cell) const { return 0 <= cell && cell < index.cells; }
  bool is_active(i64 cell) const { return is_cell(cell) && reinterpret_cast<const uint8_t*>(active)[cell]; }
  int32_t lot(uint64_t key) const { return lots[(key + clock * kClockStride) % index.cells]; }

  int32_t owner_of(i64 segment) const {
    if (!is_cell(owner[segment])) throw std::out_of_range("a segment belongs to a cell that does not exist");
    return owner[segment];
  }

  void build_index() {
    index.clock = -1;
    index.listeners.assign(index.cells, {});
    index.loads.assign(index.cells, 0);
    index.overlaps.assign(index.capacity, 0);
    for (i64 segment = 0; segment < used; segment++) {
      index.loads[owner_of(segment)]++;
      for (i64 at = segment * index.synapses; at < (segment + 1) * index.synapses; at++) {
        if (is_cell(presynaptic[at]))
          index.listeners[presynaptic[at]].push_back(segment);
        else if (presynaptic[at] != index.cells)
          throw std::out_of_range("a synapse comes from a cell that does not exist");
      }
    }
    index.clock = clock;
  }

  // The segments that reach either threshold, by cell.
  std::vector<Excited> excited() {
    const int fewest = std::min(rules.activation_threshold, rules.matching_threshold);
    std::vector<Excited> found;
    for (const int32_t cell : active_cells)
      for (const int32_t segment : index.listeners[cell])
        if (++index.overlaps[segment] == fewest) found.push_back({0, segment, 0, false});
    for (Excited& each : found) each.overlap = index.overlaps[each.segment];
    for (const int32_t cell : active_cells)
      for (const int32_t segment : index.listeners[cell]) index.overlaps[segment] = 0;
    for (Excited& each : found) {
      int connected = 0;
      for (i64 at = each.segment * index.synapses; at < (each.segment + 1) * index.synapses; at++)
        connected += is_active(presynaptic[at]) & (permanence[at] >= rules.connected);
      each.cell = owner_of(each.segment), each.firing = connected >= rules.activation_threshold;
    }
    std::sort(found.begin(), found.end(), [](const Excited& a, const Excited& b) { return a.cell < b.cell; });
    return found;
  }

  int32_t least_used(i64 column) const {
    const i64 first = column * index.per_column;
    std::tuple best(index.loads[first], lot(first), first);
    for (i64 cell = first + 1; cell < first + index.per_column; cell++)
      best = std::min(best, std::tuple(index.loads[cell], lot(cell), cell));
    return std::get<2>(best);
  }

  void remove_synapse(i64 segment, i64 at) {
    if (is_cell(presynaptic[at])) {
      List& listeners = index.listeners[presynaptic[at]];
      if (const auto place = std::find(listeners.begin(), listeners.end(), segment); place != listeners.end())
        *place = listeners.back(), listeners.pop_back();
    }
    presynaptic[at] = index.cells, permanence[at] = 0;
  }

  void adapt(i64 segment, float gain, float loss) {
    for (i64 at = segment * index.synapses; at < (segment + 1) * index.synapses; at++) {
      permanence[at] = std::min(permanence[at] + (is_active(presynaptic[at]) ? gain : loss), 1.f);
      if (!(permanence[at] > rules.dead)) remove_synapse(segment, at);
    }
  }

  void grow(i64 segment, i64 wanted) {
    if (wanted <= 0) return;
    const i64 first = segment * index.synapses, end = first + index.synapses;
    std::vector<std::pair<int32_t, int32_t>> cells;
    std::vector<std::pair<float, i64>> places;
    for (const int32_t cell : winner_cells)
      if (!std::count(presynaptic + first, presynaptic + end, cell))
        cells.emplace_back(lot(cell + segment * kSegmentStride), cell);
    for (i64 at = first; at < end; at++)
      if (!is_active(presynaptic[at])) places.emplace_back(permanence[at], at);
    std::sort(cells.begin(), cells.end());
    std::sort(places.begin(), places.end());
    for (i64 i = 0; i < std::min<i64>({wanted, i64(cells.size()), i64(places.size())}); i++) {
      const i64 at = places[i].second;
      remove_synapse(segment, at);
      presynaptic[at] = cells[i].second, permanence[at] = rules.initial;
      index.listeners[presynaptic[at]].push_back(segment);
    }
  }

  // The free segments, then the least recently used, but none that has just learned.
  void give_segments(const List& cells) {
    const size_t free = std::min<i64>(cells.size(), index.capacity - used);
    std::vector<std::pair<i64, i64>> oldest;  // a heap, the youngest on top
    for (i64 segment = 0; free < cells.size() && segment < used; segment++) {
      const bool full = oldest.size() == cells.size() - free;
      if (last_used[segment] >= (full ? oldest.front().first : clock)) continue;
      if (full) std::pop_heap(oldest.begin(), oldest.end()), oldest.pop_back();
      oldest.emplace_back(last_used[segment], segment);
      std::push_heap(oldest.begin(), oldest.end());
    }
    std::sort_heap(oldest.begin(), oldest.end());
    for (size_t i = 0; i < free + oldest.size(); i++) {
      const i64 segment = i < free ? used++ : oldest[i - free].second;
      if (i >= free) index.loads[owner_of(segment)]--;
      for (i64 at = segment * index.synapses; at < (segment + 1) * index.synapses; at++)
        remove_synapse(segment, at);
      owner[segment] = cells[i], last_used[segment] = clock, index.loads[cells[i]]++;
      grow(segment, rules.new_synapses);
    }
  }

  const std::lock_guard<std::mutex> lock;
  SegmentIndex& index;
  const Rules rules;
  int32_t* const presynaptic;
  float* const permanence;
  int32_t* const owner;
  i64* const last_used;
  i64 &clock, &used;
  const int32_t* const lots;
  bool *const active, *const winners;
  List active_cells, winner_cells, columns;
};

void advance_memory(SegmentIndex& index, const Tensors& tensors, const RuleValues& rules, Buffer columns,
                    bool learn, Buffer bursts) {
  const bool* input = columns.as<const bool>(bursts.size * index.columns);
  i64* out = bursts.as<i64>(bursts.size);
  Memory memory(index, tensors, rules);
  for (i64 step = 0; step < bursts.size; step++) out[step] = memory.step(input + step * index.columns, learn);
}

void predictive_cells(SegmentIndex& index, const Tensors& tensors, const RuleValues& rules, Buffer out) {
  Memory(index, tensors, rules).mark_predictive(out.as<bool>(index.cells));
}

Opaque segment_index(int capacity, int synapses, int columns, int per_column) {
  return Opaque::make<SegmentIndex>(capacity, synapses, columns, per_column);
}

const Exported exported[] = {
    {"segment_index", segment_index},
    {"advance_memory", advance_memory},
    {"predictive_cells", predictive_cells},
};

}  // namespace
}  // namespace sparsecl
