// Both directions are gathers: a thread writes each of its outputs once, so nothing is atomic or zeroed beforehand.
// It stays with one vector of channels, whose bias, or bias gradient, it keeps in registers.
#include "bias_act.h"

#include <algorithm>

#include "partial_sums.cuh"

namespace hitfast::bias_act {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 3;
constexpr int kRound = 4;  // pixels that a thread takes at a time

struct Pixel {
  int n, y, x;
};

// The pixels that a launch writes, dealt to blocks of `rows` pixels by `lanes` vectors. Grid: (blocks, groups).
struct Sweep {
  Divisor height, width, lanes;
  unsigned pixels;
  int rows, blocks, groups;

  Sweep(const Params& p, int halo, int device) : height(p.y.size + 2 * halo), width(p.x.size + 2 * halo) {
    pixels = p.samples * height.value * width.value;
    groups = ceil_div(p.columns(), kWarpSize);
    lanes = Divisor(ceil_div(p.columns(), groups));
    rows = kThreads / lanes.value;
    // As many blocks as the device holds at once, or fewer if that gives none of them more rounds.
    const int rounds = ceil_div<unsigned>(pixels, rows * kRound);
    const int resident = std::max(1, device_info(device).multiprocessors * kBlocksPerMultiprocessor / groups);
    blocks = ceil_div(rounds, ceil_div(rounds, resident));
  }

  __device__ int row() const { return lanes.quotient(threadIdx.x); }
  __device__ int column() const { return (blockIdx.y - row()) * lanes.value + threadIdx.x; }

  __device__ Pixel locate(unsigned index) const {
    const int line = width.quotient(index), n = height.quotient(line);
    return {n, int(line - n * height.value), int(index - line * width.value)};
  }

  // For each of this thread's pixels, finish(index, start(index)), with kInFlight started before the first is used.
  template <int kInFlight, class Start, class Finish>
  __device__ __forceinline__ void run(Start start, Finish finish) const {
    const unsigned round = rows * kInFlight;
    for (unsigned first = blockIdx.x * round + row(); first < pixels; first += gridDim.x * round) {
      decltype(start(0u)) started[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) started[i] = start(min(first + i * rows, pixels - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * rows < pixels) finish(first + i * rows, started[i]);
      }
    }
  }
};

template <class Vector>
__device__ __forceinline__ Vector& access(const Blocks& image, Pixel pixel, int column) {
  using Element = std::remove_extent_t<decltype(Vector::element)>;
  return reinterpret_cast<Vector*>(image.at<Element>(pixel.n, pixel.y, pixel.x))[column];
}

template <class T, int kVector>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    forward_kernel(const __grid_constant__ Params p, const __grid_constant__ Sweep sweep, Bias bias, bool signs_given) {
  using Vector = Packed<T, kVector>;
  const int column = sweep.column();
  if (sweep.row() >= sweep.rows || column >= p.columns()) return;
  float shift[kVector];
#pragma unroll
  for (int j = 0; j < kVector; ++j) {
    shift[j] = bias.data ? load_float(bias.data, bias.dtype, (column * kVector + j) * bias.stride) : 0.f;
  }

  struct Started {
    Vector x;
    int source;     // the pixel's index in the unpadded batch, or kNowhere
    bool original;  // and not a copy in the padding
  };
  const auto start = [&](unsigned index) {
    const Pixel to = sweep.locate(index);
    const int y = p.y.source(to.y - p.y.pad), x = p.x.source(to.x - p.x.pad);
    // A zero of the padding loads too: behind a branch, each load would be waited for before the next is issued.
    return Started{access<Vector>(p.plain, {to.n, max(y, 0), max(x, 0)}, column),
                   (y | x) < 0 ? kNowhere : (to.n * p.y.size + y) * p.x.size + x,
                   y + p.y.pad == to.y && x + p.x.pad == to.x};
  };
  sweep.run<kRound>(start, [&](unsigned index, const Started& started) {
    float values[kVector] = {};
    if (started.source != kNowhere) {
      unsigned positive = 0;
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        values[j] = started.x[j] + shift[j];
        positive |= unsigned(values[j] > 0) << j;
      }
      if (p.signs) {
        uint8_t& signs = p.signs[int64_t(started.source) * p.columns() + column];
        if (signs_given) positive = signs;
        else if (started.original) signs = positive;
#pragma unroll
        for (int j = 0; j < kVector; ++j) values[j] *= positive >> j & 1 ? 1.f : p.slope;
      }
    }
    access<Vector>(p.padded, sweep.locate(index), column) = Vector::of(values);
  });
}

// Adds the gradients of a pixel's copies in the padding to its own.
template <class T, int kVector>
__device__ __forceinline__ void fold_halo(float (&values)[kVector], const Params& p, Pixel pixel, int column) {
#pragma unroll 1
  for (int down = -1; down <= 1; ++down) {
    const PaddedAxis::Run ys = p.y.copies(pixel.y, down);
#pragma unroll 1
    for (int across = -1; across <= 1 && ys.count; ++across) {
      if (down == 0 && across == 0) continue;
      const PaddedAxis::Run xs = p.x.copies(pixel.x, across);
#pragma unroll 1
      for (int y = ys.first; y < ys.first + ys.count; ++y) {
#pragma unroll 1
        for (int x = xs.first; x < xs.first + xs.count; ++x) {
          const auto grad = access<Packed<T, kVector>>(p.padded, {pixel.n, y + p.y.pad, x + p.x.pad}, column);
#pragma unroll
          for (int j = 0; j < kVector; ++j) values[j] += grad[j];
        }
      }
    }
  }
}

// partials: [blocks, channels], or null.
template <class T, int kVector, bool kAdds>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    backward_kernel(const __grid_constant__ Params p, const __grid_constant__ Sweep sweep,
                    const __grid_constant__ Blocks addend, float* partials) {
  using Vector = Packed<T, kVector>;
  const int column = sweep.column();
  // The usual case, in which a pixel has at most one copy along each axis: its load can start with the others.
  const bool mirrors = p.y.padding == Padding::kReflect && min(p.y.size, p.x.size) >= 2 * p.y.pad + 2;
  const bool folds = p.y.pad && p.y.padding != Padding::kZeros && !mirrors;
  const int reach = mirrors ? p.y.pad : 0;
  const auto load = [&](Pixel pixel, int down, int across) {
    return access<Vector>(p.padded, {pixel.n, pixel.y + p.y.pad + down, pixel.x + p.x.pad + across}, column);
  };
  float sums[kVector] = {};

  struct Started {
    Vector grad, mirrored, added;
    unsigned positive;
  };
  const auto start = [&](unsigned index) {
    const Pixel pixel = sweep.locate(index);
    const int down = mirror_offset(pixel.y, p.y.size, reach), across = mirror_offset(pixel.x, p.x.size, reach);
    Started started{load(pixel, 0, 0), {}, {}, p.signs ? p.signs[int64_t(index) * p.columns() + column] : ~0u};
    if (down | across) started.mirrored = load(pixel, down, across);
    if (kAdds) started.added = access<Vector>(addend, pixel, column);
    return started;
  };
  const auto finish = [&](unsigned index, const Started& started) {
    const Pixel pixel = sweep.locate(index);
    const int down = mirror_offset(pixel.y, p.y.size, reach), across = mirror_offset(pixel.x, p.x.size, reach);
    float values[kVector];
#pragma unroll
    for (int j = 0; j < kVector; ++j) values[j] = started.grad[j] + started.mirrored[j];
    if (down && across) {
      const Vector below = load(pixel, down, 0), beside = load(pixel, 0, across);
#pragma unroll
      for (int j = 0; j < kVector; ++j) values[j] += below[j] + beside[j];
    }
    if (folds && (p.y.near_edge(pixel.y) || p.x.near_edge(pixel.x))) fold_halo<T>(values, p, pixel, column);
#pragma unroll
    for (int j = 0; j < kVector; ++j) {
      values[j] *= started.positive >> j & 1 ? 1.f : p.slope;
      sums[j] += values[j];
      if (kAdds) values[j] += started.added[j];
    }
    access<Vector>(p.plain, pixel, column) = Vector::of(values);
  };
  if (sweep.row() < sweep.rows && column < p.columns()) sweep.run<kAdds ? 2 : kVector == 8 ? 3 : kRound>(start, finish);
  if (!partials) return;

  float* block_sums = shared_memory<float>();  // [rows, lanes * kVector]
#pragma unroll
  for (int j = 0; j < kVector; ++j) block_sums[threadIdx.x * kVector + j] = sums[j];
  __syncthreads();
  const unsigned block_channels = sweep.lanes.value * kVector;
  const int channel = blockIdx.y * block_channels + threadIdx.x;
  if (threadIdx.x >= block_channels || channel >= p.channels) return;
  float total = 0;
  for (int row = 0; row < sweep.rows; ++row) total += block_sums[row * block_channels + threadIdx.x];
  partials[int64_t(blockIdx.x) * p.channels + channel] = total;
}

// Calls `body` with a value of the element type, and with the vector's length as a constant.
template <class Body>
void with_variant(const Params& p, Body&& body) {
  with_element_type(p.dtype, [&](auto zero) {
    if (p.vector == 1) body(zero, std::integral_constant<int, 1>{});
    else if (p.vector == 3) body(zero, std::integral_constant<int, 3>{});
    else body(zero, std::integral_constant<int, 16 / sizeof(zero)>{});
  });
}

}  // namespace

void forward(const Params& p, const Bias& bias, bool signs_given, Stream stream) {
  const Sweep sweep(p, p.y.pad, stream.device);
  with_variant(p, [&](auto zero, auto vector) {
    const auto kernel = forward_kernel<decltype(zero), decltype(vector)::value>;
    launch(kernel, {dim3(sweep.blocks, sweep.groups), kThreads}, stream, p, sweep, bias, signs_given);
  });
}

size_t bias_gradient_workspace(const Params& p, int device) {
  return sizeof(float) * Sweep(p, 0, device).blocks * p.channels;
}

void backward(const Params& p, const Blocks& addend, float* bias_grad, float* workspace, Stream stream) {
  const Sweep sweep(p, 0, stream.device);
  const LaunchShape shape{dim3(sweep.blocks, sweep.groups), kThreads, sizeof(float) * kThreads * p.vector};
  with_variant(p, [&](auto zero, auto vector) {
    using T = decltype(zero);
    constexpr int kVector = decltype(vector)::value;
    const auto kernel = addend.data ? backward_kernel<T, kVector, true> : backward_kernel<T, kVector, false>;
    launch(kernel, shape, stream, p, sweep, addend, workspace);
  });
  if (bias_grad) sum_partials(workspace, sweep.blocks, p.channels, StoreDense{bias_grad, Dtype::kFloat32}, stream);
}

}  // namespace hitfast::bias_act
