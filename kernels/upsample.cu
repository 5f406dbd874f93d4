// Every kernel here is a gather: a thread sums a few terms into a value that it alone writes.
#include "upsample.h"

#include <algorithm>

#include "device.cuh"
#include "launch.cuh"

namespace hitfast::upsample {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = 5, kSides = 4;

// Calls visit(`taps` or `edges`, a place in it, top, left, span) for the square of the weight that adds up to each.
template <class Visit>
__device__ __forceinline__ void for_each_sum(const Weights& w, int output, int input, Visit visit) {
#pragma unroll
  for (int i = 0; i < 4 * 9; ++i) {
    const int phase = i / 9, y = i % 9 / 3 * 2 - phase / 2, x = i % 3 * 2 - phase % 2;
    visit(w.taps, ((int64_t(phase) * w.outputs + output) * 9 + i % 9) * w.inputs + input, y, x, 2);
  }
  if (!w.edges) return;
#pragma unroll
  for (int i = 0; i < kSides * kSide * 2; ++i) {
    const int side = i / 2 / kSide, along = i / 2 % kSide, across = side % 2 ? kSide - 1 - i % 2 : i % 2;
    const int64_t at = ((int64_t(i / 2) * w.outputs + output) * 2 + i % 2) * w.inputs + input;
    visit(w.edges, at, side < 2 ? across : along, side < 2 ? along : across, 1);
  }
}

template <class T, bool kTransposed>
__global__ void __launch_bounds__(kThreads) weights_kernel(const __grid_constant__ Weights w) {
  const int index = blockIdx.x * kThreads + threadIdx.x, output = index / w.inputs, input = index % w.inputs;
  if (output >= w.outputs) return;
  const auto place = [&](int tap) {
    return output * w.stride[0] + input * w.stride[1] + tap / kSide * w.stride[2] + tap % kSide * w.stride[3];
  };
  float taps[kSide * kSide] = {};
  if (!kTransposed) {
#pragma unroll
    for (int tap = 0; tap < kSide * kSide; ++tap) taps[tap] = load_float(w.weight, w.weight_dtype, place(tap));
  }
  for_each_sum(w, output, input, [&](void* sums, int64_t at, int top, int left, int span) {
    T& stored = static_cast<T*>(sums)[at];
    float sum = kTransposed ? to_float(stored) : 0;
#pragma unroll
    for (int i = 0; i < span * span; ++i) {
      const int y = top + i / span, x = left + i % span;
      if (y < 0 || y >= kSide || x < 0 || x >= kSide) continue;
      if (kTransposed) taps[y * kSide + x] += sum;
      else sum += taps[y * kSide + x];
    }
    if (!kTransposed) stored = from_float<T>(sum);
  });
  if (kTransposed) {
#pragma unroll
    for (int tap = 0; tap < kSide * kSide; ++tap) store_float(w.weight, w.weight_dtype, place(tap), taps[tap]);
  }
}

// A map, seen from each of its sides.
struct Sides {
  int height, width;

  struct Pixel {
    int y, x;
  };
  __device__ int length(int side) const { return side < 2 ? width : height; }
  __device__ Pixel pixel(int side, int depth, int along) const {
    const int across = side % 2 ? (side < 2 ? height : width) - 1 - depth : depth;
    return side < 2 ? Pixel{across, along} : Pixel{along, across};
  }
  __device__ int depth(int side, Pixel p) const {
    return side == 0 ? p.y : side == 1 ? height - 1 - p.y : side == 2 ? p.x : width - 1 - p.x;
  }
  __device__ static int along(int side, Pixel p) { return side < 2 ? p.x : p.y; }

  // A pixel near several sides belongs to the first.
  __device__ bool belongs(Pixel p, int side) const {
    for (int earlier = 0; earlier < side; ++earlier) {
      if (depth(earlier, p) < 2) return false;
    }
    return true;
  }
};

// Where a line of the doubled map reads at `at`. Beyond the corners only the top and bottom do, so each counts once.
__device__ __forceinline__ int source(int side, int at, int length) {
  if (unsigned(at) < unsigned(length)) return at / 2;
  return side >= 2 ? -1 : (at < 0 ? -at : 2 * length - 2 - at) / 2;
}

enum class Map { kRead, kReadTransposed, kMend, kMendTransposed };

// The threads of one (side, sample, depth, place along the small map): for each vector of channels, this many.
HOST_DEVICE constexpr int parts(Map map) {
  return map == Map::kReadTransposed ? 1 : map == Map::kMendTransposed ? kSide : 2;
}

template <class T, Map kMap>
__global__ void __launch_bounds__(kThreads) frame_kernel(const __grid_constant__ Frame f) {
  constexpr int kVector = 16 / sizeof(T);
  constexpr bool kDoubled = kMap == Map::kMend || kMap == Map::kMendTransposed;
  using Vector = Packed<T, kVector>;
  const int vectors = f.channels / kVector, longest = max(f.height, f.width);
  unsigned rest = blockIdx.x * kThreads + threadIdx.x;
  const auto digit = [&](unsigned base) {
    const int value = rest % base;
    rest /= base;
    return value;
  };
  const int vector = digit(vectors), part = digit(parts(kMap)), place = digit(longest), depth = digit(2);
  const int sample = digit(f.samples), side = rest;
  if (side >= kSides) return;

  const Sides map{f.height << kDoubled, f.width << kDoubled};
  const auto image = [&](Sides::Pixel p) -> Vector& {
    const int64_t block = (int64_t(sample) * f.height + (p.y >> kDoubled)) * f.width + (p.x >> kDoubled);
    return static_cast<Vector*>(f.image)[(kDoubled ? block * 4 + p.y % 2 * 2 + p.x % 2 : block) * vectors + vector];
  };
  const auto line = [&](int side, int depth, int place, int tap) -> Vector& {
    const int64_t entry = ((int64_t(side) * f.samples + sample) * 2 + depth) * longest + place;
    return static_cast<Vector*>(f.lines)[(entry * (kDoubled ? kSide : 2) + tap) * vectors + vector];
  };
  float sums[kVector] = {};
  const auto add = [&](const Vector term) {
#pragma unroll
    for (int j = 0; j < kVector; ++j) sums[j] += term[j];
  };
  const int length = map.length(side);

  if constexpr (kMap == Map::kRead) {
    if (place < length && depth + part < 2) add(image(map.pixel(side, 1 - depth - part, place)));
    line(side, depth, place, part) = Vector::of(sums);
  } else if constexpr (kMap == Map::kMendTransposed) {
    const int readers[] = {2 * place, 2 * place + 1, -2, -1, length, length + 1};
#pragma unroll
    for (const int at : readers) {
      const int along = at - part + 2;
      if (source(side, at, length) == place && unsigned(along) < unsigned(length) && 2 * place < length) {
        add(image(map.pixel(side, depth, along)));
      }
    }
    line(side, depth, place, part) = Vector::of(sums);
  } else {
    const int own = place * parts(kMap) + part;
    const Sides::Pixel pixel = map.pixel(side, depth, own);
    if (own >= length || !map.belongs(pixel, side)) return;
    add(image(pixel));
    for (int near = side; near < kSides; ++near) {
      const int inwards = map.depth(near, pixel), along = Sides::along(near, pixel);
      if (inwards >= 2) continue;
      if constexpr (kMap == Map::kMend) {
#pragma unroll
        for (int tap = 0; tap < kSide; ++tap) {
          const int from = source(near, along + tap - 2, map.length(near));
          if (from >= 0) add(line(near, inwards, from, tap));
        }
      } else {
        add(line(near, 0, along, 1 - inwards));
        if (inwards == 0) add(line(near, 1, along, 0));
      }
    }
    image(pixel) = Vector::of(sums);
  }
}

template <Map kMap>
void run(const Frame& f, Stream stream) {
  const int vectors = f.channels * element_size(f.dtype) / 16;
  const int64_t threads = int64_t(kSides) * f.samples * 2 * std::max(f.height, f.width) * parts(kMap) * vectors;
  with_element_type(f.dtype, [&](auto zero) {
    launch(frame_kernel<decltype(zero), kMap>, {unsigned(ceil_div<int64_t>(threads, kThreads)), kThreads}, stream, f);
  });
}

}  // namespace

void fold_weights(const Weights& w, bool transposed, Stream stream) {
  with_element_type(w.dtype, [&](auto zero) {
    const auto kernel = transposed ? weights_kernel<decltype(zero), true> : weights_kernel<decltype(zero), false>;
    launch(kernel, {unsigned(ceil_div(w.outputs * w.inputs, kThreads)), kThreads}, stream, w);
  });
}

void read_frame(const Frame& frame, bool transposed, Stream stream) {
  (transposed ? run<Map::kReadTransposed> : run<Map::kRead>)(frame, stream);
}

void mend_frame(const Frame& frame, bool transposed, Stream stream) {
  (transposed ? run<Map::kMendTransposed> : run<Map::kMend>)(frame, stream);
}

}  // namespace hitfast::upsample
