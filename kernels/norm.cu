// The norm family on the GPU, forward and backward.
//
// A block copies its tile to shared memory once, reduces it, and maps it from there, so device memory sees each
// operand once. The chunks of a channel meet through a cluster. Where they are too many for one, the same kernel runs
// twice: to write each tile's sums, and to apply their total. All sums are added in a fixed order.
#include "launch.cuh"
#include "norm_tile.cuh"

namespace hitfast {
namespace {

using namespace norm_tile;

// Three blocks of 64 KB slabs fill a Hopper multiprocessor, so the registers must allow three too.
template <class T, int kVector, int kChannels, bool kBackward, bool kInBlocks = false>
__global__ void __launch_bounds__(kNormThreads, 3)
    norm_kernel(const __grid_constant__ NormParams params, const __grid_constant__ Tiling tiling) {
  Tile<T, kVector, kChannels, kBackward, kInBlocks>(params, tiling).run();
}

constexpr int kMergeWarps = 4;

// A warp adds up the chunks of one channel. If no launch follows to apply the total, it also derives the statistics.
template <bool kBackward>
__global__ void __launch_bounds__(kMergeWarps* kWarpSize)
    merge_kernel(const __grid_constant__ NormParams p, const Sums* parts, Sums* totals, int64_t entries, int chunks) {
  const int64_t entry = int64_t(blockIdx.x) * kMergeWarps + threadIdx.x / kWarpSize;
  if (entry >= entries) return;
  const Sums total = warp_add_up<kBackward>(chunks, [&](int i) { return parts[entry * chunks + i]; });
  if (threadIdx.x % kWarpSize) return;
  if (p.out.data) totals[entry] = total;
  else p.statistics[entry] = statistics_of(total, p);
}

template <class T, bool kBackward>
auto choose_kernel(bool wide, const NormParams& p) {
  constexpr int kWide = 16 / sizeof(T);
  if (p.in_blocks) return norm_kernel<T, kWide, kWide, kBackward, true>;
  if (!wide) return norm_kernel<T, 1, 1, kBackward>;
  return p.channels_last ? norm_kernel<T, kWide, kWide, kBackward> : norm_kernel<T, kWide, 1, kBackward>;
}

Tiling tiling_of(const NormParams& p, const NormPlan& plan) {
  const int row_steps = p.channels_last ? p.width : p.width / plan.vector;
  Tiling t{};
  t.chunks = Divisor(plan.chunks), t.groups = Divisor(plan.groups), t.row_steps = Divisor(row_steps);
  const auto walk = [&](const MapView& view) {
    const int64_t stride = view.pixel * int64_t(p.width / row_steps),
                  gap = p.height > 1 ? view.row - row_steps * stride : 0;
    const int64_t steps = std::min(plan.chunk_steps, p.height * row_steps);
    if (steps * stride + ceil_div<int64_t>(steps, row_steps) * std::abs(gap) > INT32_MAX) {
      throw std::invalid_argument("a norm's operand has its pixels too far apart");
    }
    return Walk{int(stride), int(gap)};
  };
  t.x = walk(p.x), t.second = walk(p.second), t.out = walk(p.out), t.residual_grad = walk(p.residual_grad);
  t.rows = kNormThreads / plan.lanes;
  t.row_bits = (t.rows - 1) * (p.channels_last ? plan.lanes : 1);  // neighbouring threads read neighbouring memory
  t.tile_channels = plan.tile_channels, t.steps = p.height * row_steps, t.chunk_steps = plan.chunk_steps;
  t.items = plan.items, t.slots = plan.slots;
  t.skew = p.pad && p.channels_last ? 5 : p.pad ? 8 : 0;  // planar rows keep their 32-byte sectors
  return t;
}

}  // namespace

void launch_norm(const NormParams& p, const NormPlan& plan, Sums* workspace, Stream stream) {
  void (*kernel)(NormParams, Tiling) = nullptr;
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    kernel = (p.backward ? choose_kernel<T, true> : choose_kernel<T, false>)(plan.vector > 1, p);
  });
  const LaunchShape shape{unsigned(plan.blocks), kNormThreads, plan.shared_bytes, plan.fused ? plan.chunks : 1u};
  Tiling t = tiling_of(p, plan);
  if (plan.fused) return launch(kernel, shape, stream, p, t);

  t.phase = Phase::kSum, t.parts = workspace, t.part_count = plan.chunks;
  launch(kernel, shape, stream, p, t);
  if (plan.merge || !p.out.data) {
    const int64_t entries = int64_t(p.samples) * p.channels;
    const LaunchShape merging{unsigned(ceil_div<int64_t>(entries, kMergeWarps)), kMergeWarps * kWarpSize};
    t.parts = workspace + entries * plan.chunks, t.part_count = 1;
    launch(p.backward ? merge_kernel<true> : merge_kernel<false>, merging, stream, p, workspace, t.parts, entries,
           plan.chunks);
  }
  t.phase = Phase::kApply;
  if (p.out.data) launch(kernel, shape, stream, p, t);
}

}  // namespace hitfast
