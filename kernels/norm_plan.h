// How a norm is cut into blocks on a given GPU. Plain C++, so it is tested without one.
//
// A block stages one tile in shared memory: `lanes` columns by one chunk of the pixels. A column is what one thread
// reads of a pixel: a vector of channels if channels come last, and otherwise one channel.
#pragma once

#include <algorithm>

#include "norm.h"

namespace hitfast {

constexpr int kNormThreads = 256;
constexpr int kNormMaxItems = 32;  // accesses of one thread; a bit mask tracks them

struct NormShape {
  int64_t samples, channels, pixels;
  int element_bytes;
  int vector;    // elements an access: 16 bytes' worth, or 1
  int operands;  // staged tensors: x, and perhaps a second
  bool channels_last, per_sample;
};

struct NormPlan {
  int vector, lanes, tile_channels;
  int groups, chunks;  // tiles across the channels, and along the pixels
  int chunk_steps;     // accesses down one column of a tile
  int items;           // accesses of one thread, for each operand
  int slots;           // warps that share a column
  bool fused;          // one launch, with a cluster across the chunks. Otherwise one sums and another applies
  bool merge;          // a launch between those two adds up the chunks' sums
  int64_t blocks;
  size_t shared_bytes, workspace_bytes;
};

inline int ceil_power_of_two(int64_t value, int limit) {
  int power = 1;
  while (power < value && power < limit) power *= 2;
  return power;
}

// 8 is portable. A whole H100 or B200 also runs 16; a partition of one may not.
inline int largest_cluster(const DeviceInfo& device) {
  if (device.capability < 90) return 1;
  return device.capability <= 100 && device.multiprocessors >= 100 ? 16 : 8;
}

inline NormPlan plan_norm(const NormShape& s, const DeviceInfo& device) {
  const int access = s.vector * s.element_bytes, column_channels = s.channels_last ? s.vector : 1;
  const int64_t columns = s.channels / column_channels, steps = s.pixels * column_channels / s.vector;

  // At least two blocks fit a multiprocessor, so that one loads while another computes.
  const int slab_bytes = device.shared_per_multiprocessor >= 160 * 1024 ? 64 * 1024 : 32 * 1024;
  const auto accesses = [&](int bytes) { return std::min(bytes / (access * s.operands), kNormMaxItems * kNormThreads); };
  const int capacity = accesses(slab_bytes);
  // An eighth more may cost the third block, which a single launch repays. It takes in maps of side 96.
  const int fused_capacity = accesses(slab_bytes + (device.shared_per_multiprocessor >= 224 * 1024) * slab_bytes / 8);
  const int smallest = 2 * kNormThreads;  // a smaller tile is all overhead
  const int max_cluster = largest_cluster(device);

  // Channels-last tiles span a 128-byte line if they can, half of one gladly, and a 32-byte sector at the least.
  const int planar_lanes = std::min(64, kNormThreads / ceil_power_of_two(steps, 32));
  const int widest = ceil_power_of_two(columns, s.channels_last ? std::min(32, 128 / access) : planar_lanes);
  const int preferred = s.channels_last ? 64 / access : 1, narrowest = s.channels_last ? 32 / access : 1;

  int64_t lanes = widest, chunks = 1;
  const auto tile = [&] { return lanes * ceil_div(steps, chunks); };
  const auto blocks = [&] { return s.samples * ceil_div(columns, lanes) * chunks; };
  const auto chip_has_room = [&] { return blocks() < 15 * device.multiprocessors / 16 && tile() > smallest; };

  while (tile() > fused_capacity || chip_has_room()) {
    if (lanes > preferred) lanes /= 2;
    else if (chunks < max_cluster) chunks *= 2;
    else if (lanes > narrowest) lanes /= 2;
    else break;
  }
  const bool mostly_idle = blocks() < device.multiprocessors / 4 && tile() > capacity / 2;
  const bool fused = !s.per_sample && tile() <= fused_capacity && !mostly_idle;
  if (!fused) {
    lanes = widest;
    while (!s.channels_last && lanes > 1 && lanes * steps > capacity) lanes /= 2;
    chunks = ceil_div(steps, capacity / lanes);
    while (blocks() < 3 * device.multiprocessors / 2 && tile() > smallest) chunks *= 2;
  }

  NormPlan plan{};
  const int rows = kNormThreads / int(lanes);
  plan.vector = s.vector, plan.lanes = int(lanes), plan.tile_channels = int(lanes) * column_channels;
  plan.chunk_steps = int(ceil_div<int64_t>(ceil_div(steps, chunks), 8) * 8);  // chunks start on whole lines
  if (!fused) chunks = ceil_div<int64_t>(steps, plan.chunk_steps);
  plan.groups = int(ceil_div(columns, lanes)), plan.chunks = int(chunks), plan.blocks = blocks();
  plan.items = ceil_div(plan.chunk_steps, rows);
  plan.slots = s.channels_last ? kNormThreads / 32 : ceil_div(rows, 32);
  plan.fused = fused;
  // Without that launch, every applying block adds the sums up for itself.
  plan.merge = !fused && chunks > 1 && (chunks > 8 || (s.per_sample && chunks * s.channels > 512));
  plan.shared_bytes = size_t(plan.items) * kNormThreads * access * s.operands +
                      plan.tile_channels * ((plan.slots + 1) * sizeof(Sums) + sizeof(Coefficients));
  plan.workspace_bytes = fused ? 0 : s.samples * s.channels * (chunks + plan.merge) * sizeof(Sums);
  return plan;
}

// 16-byte accesses need every operand to allow them.
inline NormShape shape_of(const NormParams& p) {
  const int bytes = element_size(p.dtype), vector = 16 / bytes;
  bool wide = (p.channels_last ? p.channels : p.width) % vector == 0 && (p.channels_last || p.pad == 0);
  for (const MapView* view : {&p.x, &p.second, &p.out, &p.residual_grad}) {
    const int64_t outer = view->sample | view->row | (p.channels_last ? view->pixel : view->channel);
    wide = wide && outer % vector == 0 && reinterpret_cast<uintptr_t>(view->data) % 16 == 0;
  }
  const int operands = p.second.data ? 2 : 1;
  const int64_t pixels = int64_t(p.height) * p.width;
  return {p.samples, p.channels, pixels, bytes, wide ? vector : 1, operands, p.channels_last, p.per_sample};
}

// In norm.cu.
void launch_norm(const NormParams& params, const NormPlan& plan, Sums* workspace, Stream stream);

}  // namespace hitfast
