// The half-precision product on Hopper's tensor cores. A block rebuilds one 128x128 tile of the weight
// after another in shared memory, so no dense weight crosses the memory bus. Triton cannot scatter to shared
// memory.
//
// shared_tiles.py defines the capitals, and describes the plan.

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct Arguments {
  u16* out;
  const u16 *x, *values, *bias;
  const int *starts, *shifts;
  const u16* places;
  i64 batch, inputs, outputs;
};

constexpr int kSide = 128, kThreads = 256;
// Tensor cores read a tile as two panels of 64 columns, whose lines are swizzled in pieces of 16 bytes.
constexpr u32 kLine = 128, kWeightPanel = kSide * kLine, kInputPanel = SAMPLES * kLine;
constexpr u32 kOperands = 2 * kWeightPanel + 2 * kInputPanel;
constexpr int kSumsPitch = kSide + 4;  // keeps a warp's sums in different banks

extern __shared__ __align__(1024) char shared[];

__device__ u32 address_of(const void* in_shared) { return __cvta_generic_to_shared(in_shared); }

__device__ u32 swizzled(u32 line, u32 column, u32 panel) {
  return column / 64 * panel + line * kLine + (column % 64 * 2 ^ line % 8 * 16);
}

__device__ u64 descriptor(const char* panel) {
  constexpr u64 kSwizzled = 1ull << 62, kEightLines = 8 * kLine / 16;
  return kSwizzled | kEightLines << 32 | kEightLines << 16 | (address_of(panel) & 0x3FFFF) / 16;
}

// Copies 16 bytes in the background, or writes zeros.
__device__ void copy_ahead(void* to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address_of(to)), "l"(from),
               "r"(inside ? 16 : 0)
               : "memory");
}

__device__ void synchronise_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ float load_from(int split, const float* own) {
  if (SPLITS == 1) return *own;
  u64 theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own), "r"(split));
  return *reinterpret_cast<const float*>(theirs);
}

// Starts `sums += weights @ inputs` for a warpgroup's 64 outputs.
__device__ void multiply(float (&sums)[SAMPLES / 2]) {
  const u32 own = 64 * __shfl_sync(~0u, threadIdx.x / 128, 0);  // tells the compiler that a warp agrees
  const u64 weights = descriptor(shared + (TRANSPOSED ? own / 64 * kWeightPanel : own * kLine));
  const u64 inputs = descriptor(shared + 2 * kWeightPanel);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (u32 k = 0; k < kSide; k += 16)
    asm volatile(MULTIPLY
                 : SUMS
                 : "l"(weights + (TRANSPOSED ? k * kLine : swizzled(0, k, kWeightPanel)) / 16),
                   "l"(inputs + swizzled(0, k, kInputPanel) / 16));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Entries `start` to `end` of the plan's list, which threads take in turns. Turns past the end repeat the
// last entry, which costs less than testing each.
struct Span {
  int start, end;

  __device__ u32 entry(int turn) const {
    return min(u32(start) + threadIdx.x + turn * kThreads, u32(end - 1));
  }

  __device__ void load_places(u32 (&places)[TURNS], const Arguments& a) const {
    if (start >= end) return;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) places[turn] = __ldg(a.places + entry(turn));
  }

  __device__ void load_values(u16 (&values)[TURNS], const u32 (&places)[TURNS], const Arguments& a,
                              const int* shifts) const {
    if (start >= end) return;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      values[turn] = __ldg(a.values + (entry(turn) + shifts[places[turn] / kLine % kSide]));
  }

  __device__ void scatter(const u16 (&values)[TURNS], const u32 (&places)[TURNS]) const {
    if (start >= end) return;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) *reinterpret_cast<u16*>(shared + places[turn]) = values[turn];
  }
};

// Adds up the splits in a fixed order, and writes whole lines of the output.
__device__ void finish(float (&sums)[SAMPLES / 2], const Arguments& a, i64 first_sample, i64 first_output) {
  float* const totals = reinterpret_cast<float*>(shared);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < SAMPLES / 2; ++i) {
    asm volatile("" : "+f"(sums[i])::"memory");  // not before the tensor cores are done
    totals[(i / 4 * 8 + lane % 4 * 2 + i % 2) * kSumsPitch + warp * 16 + lane / 4 + i / 2 % 2 * 8] = sums[i];
  }
  const i64 output = first_output + threadIdx.x % kSide;
  float bias = 0;
  if (a.bias && output < a.outputs) asm(WIDEN : "=f"(bias) : "h"(a.bias[output]));
  synchronise_cluster();
  const int samples = output < a.outputs ? min(a.batch - first_sample, i64(SAMPLES)) : 0;
#pragma unroll 8
  for (int sample = blockIdx.x % SPLITS * 2 + threadIdx.x / kSide; sample < samples; sample += 2 * SPLITS) {
    float total = bias;
#pragma unroll
    for (int split = 0; split < SPLITS; ++split)
      total += load_from(split, totals + sample * kSumsPitch + threadIdx.x % kSide);
    u16 narrow;
    asm(NARROW : "=h"(narrow) : "f"(total));
    __stcg(a.out + (first_sample + sample) * a.outputs + output, narrow);
  }
  if (SPLITS > 1) synchronise_cluster();  // the others may still be reading our sums
}

// While one tile is multiplied, the next one's values and the places of the one after are on their way.
extern "C" __global__ void __cluster_dims__(SPLITS, 1, 1) __launch_bounds__(kThreads, BLOCKS)
    shared_tile_spmm(const Arguments a) {
  const int bands = (a.outputs + kSide - 1) / kSide, steps = (a.inputs + kSide - 1) / kSide;
  const int split = blockIdx.x % SPLITS, band = blockIdx.x / SPLITS % bands;
  const int first = i64(steps) * split / SPLITS, last = i64(steps) * (split + 1) / SPLITS;
  const i64 first_sample = i64(blockIdx.x / SPLITS / bands) * SAMPLES;

  const auto tile = [&](int step) {
    return TRANSPOSED ? i64(step) * bands + band : i64(band) * steps + step;
  };
  const auto shifts = [&](int step) {
    return reinterpret_cast<int*>(shared + kOperands) + (step & 1) * kSide;
  };
  const auto span_of = [&](int step) {
    const int* at = a.starts + tile(step);
    return step < last ? Span{__ldg(at), __ldg(at + 1)} : Span{};
  };
  const auto fetch_shifts = [&](int step) {
    if (step < last && threadIdx.x < kSide / 4)
      copy_ahead(shifts(step) + 4 * threadIdx.x, a.shifts + tile(step) * kSide + 4 * threadIdx.x, true);
  };
  const auto prepare = [&](int step) {
    const u32 line = threadIdx.x / 16, column = threadIdx.x % 16 * 8;
    const i64 input = i64(step) * kSide + column;
    const int samples = input < a.inputs ? min(a.batch - first_sample, i64(SAMPLES)) : 0;
    const u16* from = a.x + (first_sample + line) * a.inputs + input;
    char* const to = shared + 2 * kWeightPanel + swizzled(line, column, kInputPanel);
#pragma unroll
    for (int sample = 0; sample < SAMPLES; sample += 16, from += 16 * a.inputs)
      copy_ahead(to + sample * kLine, from, int(line) + sample < samples);
    fetch_shifts(step + 1);
#pragma unroll
    for (u32 piece = 0; piece < 2 * kWeightPanel / 16; piece += kThreads)
      reinterpret_cast<int4*>(shared)[piece + threadIdx.x] = int4{};
  };

  float sums[SAMPLES / 2] = {};
  u32 places[TURNS] = {}, next_places[TURNS] = {};
  u16 values[TURNS] = {};
  fetch_shifts(first);
  Span span = span_of(first), next = span_of(first + 1), later = span_of(first + 2);
  asm volatile("cp.async.commit_group;");
  prepare(first);
  asm volatile("cp.async.commit_group;");
  span.load_places(places, a);
  next.load_places(next_places, a);
  asm volatile("cp.async.wait_group 1;" ::: "memory");
  __syncthreads();
  span.load_values(values, places, a, shifts(first));

  for (int step = first;; ++step) {
    span.scatter(values, places);
    while (span.end - span.start > TURNS * kThreads) {  // an unusually full tile
      span.start += TURNS * kThreads;
      span.load_places(places, a);
      span.load_values(values, places, a, shifts(step));
      span.scatter(values, places);
    }
    asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    multiply(sums);
    if (step + 1 == last) break;

    span = next, next = later, later = span_of(step + 3);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) places[turn] = next_places[turn];
    span.load_values(values, places, a, shifts(step + 1));
    next.load_places(next_places, a);
    wait_for_products();
    __syncthreads();
    prepare(step + 1);
    __syncthreads();
  }
  wait_for_products();
  __syncthreads();
  finish(sums, a, first_sample, i64(band) * kSide);
}
