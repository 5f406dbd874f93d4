// What one block of the norm does with its tile: stage it in shared memory, reduce it, and map it.
#pragma once

#include "device.cuh"
#include "norm_plan.h"

namespace hitfast::norm_tile {

enum class Phase { kFused, kSum, kApply };

// Within a tile, an access is at step * stride + rows_crossed * gap. 32 bits suffice, whatever the tensor's size.
struct Walk {
  int stride, gap;
};

struct Tiling {
  Phase phase;
  Walk x, second, out, residual_grad;
  Divisor chunks, groups, row_steps;  // row_steps: accesses along one row of the image
  int rows;                           // threads down each column of the tile; a power of two
  int row_bits;                       // the bits of threadIdx.x that number the row; the others number the lane
  int tile_channels, steps, chunk_steps, items, slots;
  int skew;
  Sums* parts;  // [samples, channels, part_count]
  int part_count;
};

// Sums::add for a whole warp, of part(0) ... part(count - 1). Every lane gets the total.
template <bool kBackward, class Part>
__device__ __forceinline__ Sums warp_add_up(int count, Part part) {
  Sums total = part(0).template empty_total<kBackward>();
#pragma unroll 4
  for (int i = threadIdx.x % kWarpSize; i < count; i += kWarpSize) total.add<kBackward>(part(i));
  if (kBackward) total.pivot = warp_sum(total.pivot);
  return {total.pivot, warp_sum(total.count), warp_sum(total.first), warp_sum(total.second)};
}

// One thread's view of its block's tile. An access is kVector elements, which belong to kChannels channels.
template <class T, int kVector, int kChannels, bool kBackward, bool kInBlocks>
class Tile {
  using Vector = Packed<T, kVector>;
  static constexpr int kPixels = kVector / kChannels;
  static constexpr bool kMayHaveHalo = kPixels == 1;  // a halo would misalign vectors of pixels

  struct Position {
    int step, rows_crossed;
  };
  struct Mirror {
    int down, across;
  };  // from a pixel to its reflections in the halo; 0 for none

  const NormParams& p;
  const Tiling& t;
  int sample, chunk, first_channel;
  int column;            // this thread's first channel, within the tile
  int row;               // its place in the column
  int start_h, start_w;  // where the chunk begins, in image rows and in steps along one
  int items;             // its accesses
  Vector *xs, *seconds;  // its staged operands, kNormThreads apart
  Sums *warp_sums, *tile_sums;
  Coefficients* coefficients;

 public:
  __device__ __forceinline__ Tile(const NormParams& params, const Tiling& tiling) : p(params), t(tiling) {
    // Applying runs backwards, to begin with the tiles that summing left in L2.
    const int block = t.phase == Phase::kApply ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const int strip = t.chunks.quotient(block);
    sample = t.groups.quotient(strip);
    chunk = block - strip * t.chunks.value;
    first_channel = (strip - sample * t.groups.value) * t.tile_channels;
    column = gather_bits(threadIdx.x, ~t.row_bits) * kChannels;
    row = gather_bits(threadIdx.x, t.row_bits);
    const int start = chunk * t.chunk_steps;
    start_h = t.row_steps.quotient(start), start_w = start - start_h * t.row_steps.value;

    const int length = first_channel + column < p.channels ? max(0, min(t.chunk_steps, t.steps - start)) : 0;
    const int whole = length >> __popc(t.row_bits);
    items = whole + (step(whole) < length);

    const int slab = t.items * kNormThreads;
    xs = shared_memory<Vector>() + threadIdx.x;
    seconds = xs + slab;
    warp_sums = reinterpret_cast<Sums*>(shared_memory<Vector>() + (p.second.data ? 2 : 1) * slab);
    tile_sums = warp_sums + t.slots * t.tile_channels;
    coefficients = reinterpret_cast<Coefficients*>(tile_sums + t.tile_channels);
  }

  // The first threads each also own one channel of the tile, and do its scalar work while the copies are in flight.
  __device__ __forceinline__ void run() {
    stage();
    const int channel = first_channel + threadIdx.x;
    const bool owner = threadIdx.x < t.tile_channels && channel < p.channels;
    const int64_t entry = int64_t(sample) * p.channels + channel;
    const bool clustered = t.phase == Phase::kFused && t.chunks.value > 1;

    float gamma = 0, beta = 0, input_bias = 0;
    Statistics statistics{};
    if (owner) {
      gamma = gamma_of(channel);
      beta = load_or_zero(p.beta, channel);
      if (kInBlocks && !kBackward) input_bias = load_or_zero(p.input_bias, channel);
      if (kBackward) statistics = p.statistics[entry];
      if (kBackward) coefficients[threadIdx.x] = coefficients_of(statistics, gamma, beta);
    }

    Sums own{};
    if (t.phase == Phase::kApply) {
      if (owner) own = add_up<kBackward>(t.part_count, [&](int i) { return t.parts[entry * t.part_count + i]; });
    } else {
      if (kBackward) __syncthreads();
      sum_within_warps();
      __syncthreads();
      if (owner) own = add_up<kBackward>(t.slots, [&](int i) { return warp_sums[i * t.tile_channels + threadIdx.x]; });
      if (kInBlocks) own.pivot += input_bias;
      if (t.phase == Phase::kSum) {
        if (owner) t.parts[entry * t.part_count + chunk] = own;
        return;
      }
      if (clustered) own = sum_over_cluster(own, owner);
    }

    Sums group = kBackward ? own.times(gamma) : own;
    if (p.per_sample && threadIdx.x / kWarpSize * kWarpSize < t.tile_channels) group = sum_over_sample();
    if (owner && kBackward) {
      complete_for_backward(coefficients[threadIdx.x], group, statistics);
      if (chunk == 0) store(p.gamma_grad, channel, standardised_sum(own, statistics));
      if (chunk == 0) store(p.beta_grad, channel, own.first);
      if (kInBlocks && chunk == 0) store(p.input_bias, channel, input_bias_gradient(coefficients[threadIdx.x], own));
    } else if (owner) {
      statistics = statistics_of(group, p);
      statistics.mean -= input_bias;  // so that the map, and all of backward, need not add it
      coefficients[threadIdx.x] = coefficients_of(statistics, gamma, beta);
      if (chunk == 0) p.statistics[entry] = statistics;
    }
    __syncthreads();

    // A block's shared memory must outlive its peers' reads of it.
    if (clustered) cluster_arrive_relaxed();
    if constexpr (kBackward) apply_backward();
    else if (p.second.data) apply_forward<true>();
    else if (p.out.data) apply_forward<false>();
    if (clustered) cluster_wait();
  }

 private:
  // The bits of `value` under a mask that is one run of ones.
  __device__ __forceinline__ static int gather_bits(unsigned value, unsigned mask) {
    return (value & mask) >> (__ffs(mask) - 1);
  }

  // The skew walks a thread across the image's columns, so that none is left with a whole border to reflect.
  __device__ __forceinline__ int step(int item) const { return item * t.rows + ((row + item * t.skew) & (t.rows - 1)); }

  __device__ __forceinline__ Position position(int item) const {
    return {step(item), t.row_steps.quotient(start_w + step(item))};
  }

  __device__ __forceinline__ int h_of(Position where) const { return start_h + where.rows_crossed; }
  __device__ __forceinline__ int w_of(Position where) const {
    return start_w + where.step - where.rows_crossed * p.width;
  }

  // The same as asking mirror_of, in the few instructions that every access can afford.
  __device__ __forceinline__ bool is_reflected(Position where) const {
    const auto near_edge = [&](int i, int size) { return unsigned(min(i, size - 1 - i) - 1) < unsigned(p.pad); };
    return kMayHaveHalo && (near_edge(h_of(where), p.height) | near_edge(w_of(where), p.width));
  }

  __device__ __forceinline__ Mirror mirror_of(Position where) const {
    return {mirror_offset(h_of(where), p.height, p.pad), mirror_offset(w_of(where), p.width, p.pad)};
  }

  // The chunk's first pixel, in this thread's column.
  __device__ __forceinline__ T* origin(const MapView& view) const {
    return view.origin<T>(sample, first_channel + column) + view.offset(start_h, start_w * kPixels);
  }

  __device__ __forceinline__ static Vector& at(T* origin, Walk walk, Position where) {
    return *reinterpret_cast<Vector*>(origin + (where.step * walk.stride + where.rows_crossed * walk.gap));
  }

  // In x or its gradient.
  __device__ __forceinline__ Vector& input_at(T* origin, Walk walk, Position where) const {
    if (kInBlocks) origin += ((w_of(where) & ~1) + (h_of(where) & 1) * (2 - p.width)) * p.channels;
    return at(origin, walk, where);
  }

  __device__ __forceinline__ float load_or_zero(const ChannelView& view, int channel) const {
    return view.data ? load_float(view.data, view.dtype, view.index(sample, channel)) : 0;
  }

  __device__ __forceinline__ float gamma_of(int channel) const {
    return p.gamma.data ? p.scale_offset + load_float(p.gamma.data, p.gamma.dtype, p.gamma.index(sample, channel)) : 1;
  }

  __device__ __forceinline__ void store(const ChannelView& view, int channel, float value) const {
    if (view.data) store_float(view.data, view.dtype, view.index(sample, channel), value);
  }

  // A thread reads back only what it staged itself, so the slab needs no barrier.
  __device__ __forceinline__ void stage() {
    T *x = origin(p.x), *second = origin(p.second);
    const bool wants_second = kBackward || (p.second.data && t.phase != Phase::kSum);
    unsigned to_fold = 0;
#pragma unroll 4
    for (int item = 0; item < items; ++item) {
      const Position where = position(item);
      copy_async(xs + item * kNormThreads, &input_at(x, t.x, where));
      if (kBackward && p.reflect && is_reflected(where)) to_fold |= 1u << item;
      else if (wants_second) copy_async(seconds + item * kNormThreads, &at(second, t.second, where));
    }
    // Last, and each lane at its own item: the waits for these loads overlap each other and the copies.
    for (; to_fold; to_fold &= to_fold - 1) fold(second, __ffs(to_fold) - 1);
  }

  // Stages a border pixel's gradient together with that of its reflections.
  __device__ __forceinline__ void fold(T* grad, int item) {
    const Position where = position(item);
    const Mirror mirror = mirror_of(where);
    const auto load = [&](int down, int across) { return at(grad + p.second.offset(down, across), t.second, where); };
    // With only one reflection these repeat two addresses, which is cheaper than a branch between the loads.
    const Vector own = load(0, 0), both = load(mirror.down, mirror.across);
    const Vector down = load(mirror.down, 0), across = load(0, mirror.across);
    const bool corner = mirror.down && mirror.across;
    float folded[kVector];
#pragma unroll
    for (int j = 0; j < kVector; ++j) folded[j] = own[j] + both[j] + (corner ? down[j] + across[j] : 0);
    seconds[item * kNormThreads] = Vector::of(folded);
  }

  __device__ __forceinline__ void sum_within_warps() {
    Sums sums[kChannels];
    Coefficients c[kChannels];
    if (kBackward) load_coefficients(c);
    wait_for_copies();
    const Vector leading = items ? xs[0] : Vector{};
#pragma unroll
    for (int k = 0; k < kChannels; ++k) sums[k] = {kBackward ? 0 : leading[k], float(items * kPixels), 0, 0};
#pragma unroll(kInBlocks && kBackward ? 1 : 2)  // a third sum leaves no registers for a second item
    for (int item = 0; item < items; ++item) {
      const Vector x = xs[item * kNormThreads], grad = kBackward ? seconds[item * kNormThreads] : x;
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        const int k = j % kChannels;
        const float centred = x[j] - (kBackward ? c[k].mean : sums[k].pivot);
        const float term = kBackward ? gated(grad[j], centred * c[k].scale + c[k].shift, p.slope) : centred;
        sums[k].first += term;
        sums[k].second += term * centred;
        if (kInBlocks && kBackward) sums[k].pivot += centred;
      }
    }

    // The lanes of a column adopt their leader's mean as their pivot, after which their sums simply add.
    const int lane = threadIdx.x % kWarpSize, across = t.row_bits % kWarpSize, leader = lane & ~across;
    float count = sums[0].count;
    if (!kBackward) {
      const float share = __fdividef(1, fmaxf(count, 1));
#pragma unroll
      for (int k = 0; k < kChannels; ++k) {
        sums[k] = sums[k].about(__shfl_sync(kWholeWarp, sums[k].pivot + sums[k].first * share, leader));
      }
    }
    for (int bits = across; bits; bits &= bits - 1) {
      const int offset = bits & -bits;
      count += __shfl_xor_sync(kWholeWarp, count, offset);
#pragma unroll
      for (int k = 0; k < kChannels; ++k) {
        sums[k].first += __shfl_xor_sync(kWholeWarp, sums[k].first, offset);
        sums[k].second += __shfl_xor_sync(kWholeWarp, sums[k].second, offset);
        if (kInBlocks && kBackward) sums[k].pivot += __shfl_xor_sync(kWholeWarp, sums[k].pivot, offset);
      }
    }
    if (lane != leader) return;
    Sums* slot = warp_sums + (row >> __popc(across)) * t.tile_channels + column;
#pragma unroll
    for (int k = 0; k < kChannels; ++k) slot[k] = {sums[k].pivot, count, sums[k].first, sums[k].second};
  }

  __device__ __forceinline__ Sums sum_over_cluster(Sums own, bool owner) {
    Sums* mine = tile_sums + threadIdx.x;
    if (owner) *mine = own;
    cluster_arrive();
    cluster_wait();
    if (owner) own = add_up<kBackward>(t.chunks.value, [&](int rank) { return *cluster_peer(mine, rank); });
    return own;
  }

  __device__ __forceinline__ Sums sum_over_sample() const {
    const int count = p.channels * t.part_count;
    const Sums* parts = t.parts + int64_t(sample) * count;
    return warp_add_up<kBackward>(
        count, [&](int i) { return kBackward ? parts[i].times(gamma_of(i / t.part_count)) : parts[i]; });
  }

  __device__ __forceinline__ void load_coefficients(Coefficients (&c)[kChannels]) const {
#pragma unroll
    for (int k = 0; k < kChannels; ++k) c[k] = coefficients[column + k];
  }

  template <bool kResidual>
  __device__ __forceinline__ void apply_forward() {
    Coefficients c[kChannels];
    load_coefficients(c);
    T* y = origin(p.out);
    unsigned to_reflect = 0;
    wait_for_copies();
#pragma unroll 2
    for (int item = 0; item < items; ++item) {
      const Vector x = xs[item * kNormThreads], residual = kResidual ? seconds[item * kNormThreads] : x;
      float values[kVector];
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        values[j] = activated(x[j], c[j % kChannels], p.slope);
        if (kResidual) values[j] += residual[j];
      }
      const Position where = position(item);
      const Vector result = Vector::of(values);
      at(y, t.out, where) = result;
      if (is_reflected(where)) xs[item * kNormThreads] = result, to_reflect |= 1u << item;
    }
    for (; to_reflect; to_reflect &= to_reflect - 1) write_halo(y, __ffs(to_reflect) - 1);
  }

  __device__ __forceinline__ void write_halo(T* y, int item) const {
    const Position where = position(item);
    const Mirror mirror = mirror_of(where);
    Vector value = xs[item * kNormThreads];
    if (!p.reflect) value = Vector{};
    const auto write = [&](int down, int across) { at(y + p.out.offset(down, across), t.out, where) = value; };
    write(mirror.down, mirror.across);
    if (mirror.down && mirror.across) write(mirror.down, 0), write(0, mirror.across);
  }

  __device__ __forceinline__ void apply_backward() {
    Coefficients c[kChannels];
    load_coefficients(c);
    T* x_grad = origin(p.out);
    wait_for_copies();
#pragma unroll 1
    for (int item = 0; item < items; ++item) {
      const Vector x = xs[item * kNormThreads], grad = seconds[item * kNormThreads];
      float values[kVector];
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        const Coefficients& k = c[j % kChannels];
        const float centred = x[j] - k.mean, g = gated(grad[j], centred * k.scale + k.shift, p.slope);
        values[j] = g * k.scale + (centred * k.grad_slope + k.grad_shift);
      }
      input_at(x_grad, t.out, position(item)) = Vector::of(values);
    }
    if (!p.residual_grad.data) return;
    T* residual_grad = origin(p.residual_grad);
#pragma unroll 1
    for (int item = 0; item < items; ++item)
      at(residual_grad, t.residual_grad, position(item)) = seconds[item * kNormThreads];
  }
};

}  // namespace hitfast::norm_tile
