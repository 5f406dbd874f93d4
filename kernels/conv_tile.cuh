// A tile of a channels-last image in shared memory, and the pipeline that streams a block's tiles through it.
#pragma once

#include <tensor_core.cuh>

#include "device.cuh"
#include "grouped_conv.h"

namespace hitfast::conv {

constexpr int kChunk = 8;  // channels in 16 bytes: one asynchronous copy, and one row of an ldmatrix
constexpr int kStripChunks = kStrip / kChunk;
constexpr int kSlabChunks = kSlab / kChunk;
constexpr int kSlabStrips = kSlab / kStrip;

// One side of the image with its padding. Every padding mode is a choice of `before` and `after`.
struct Axis {
  int size;
  int before, after;  // the positions that -1 and `size` stand for; kNowhere for zeros

  // Three selects: as one nested conditional it compiles to branches.
  __device__ int source(int at) const {
    int found = at < 0 ? before : at;
    found = at == size ? after : found;
    return at > size ? kNowhere : found;
  }

  // Whether either end's padding stands for a position in [first, first + count).
  __device__ bool lands_in(int first, unsigned count) const {
    return unsigned(before - first) < count || unsigned(after - first) < count;
  }
};

inline Axis padded_axis(int size, Padding padding) {
  const PaddedAxis axis{size, 1, padding};
  return {size, axis.before, axis.after};
}

struct Image {
  const uint4* chunks;  // [N, H, W, C / kChunk]
  Axis y, x;
  int pixel_chunks;
  const Statistics* statistics;  // these two as in Input
  float slope;
};

inline Image padded_image(const Input& input, const Shape& shape, Padding padding) {
  const Axis y = padded_axis(shape.height, padding), x = padded_axis(shape.width, padding);
  return {static_cast<const uint4*>(input.data), y, x, shape.channels / kChunk, input.statistics, input.slope};
}

struct TileOrigin {
  int sample, y, x;
};

// kTileHeight x kTileWidth pixels and a halo, by the kSlab channels of blockIdx.y. A pixel's chunks are permuted by
// its column, so that the eight neighbouring pixels that an ldmatrix reads together cover all 32 banks.
template <int kHalo>
struct Tile {
  static constexpr int kRows = kTileHeight + 2 * kHalo, kColumns = kTileWidth + 2 * kHalo;
  uint4 chunks[kRows][kColumns][kSlabChunks];

  __device__ uint4* at(int row, int column, int chunk) { return &chunks[row][column][chunk ^ (column & 7)]; }

  template <int kThreads>
  __device__ void start_loading(const Image& image, const TileOrigin& origin) {
    const uint4* sample = image.chunks + int64_t{origin.sample} * image.y.size * image.x.size * image.pixel_chunks;
    for_own_chunks<kThreads>(image, origin, [&](uint4* chunk, bool exists, unsigned offset) {
      copy_or_zero_async(chunk, sample + offset, exists);
    });
  }

  // Waits for this thread's copies, and applies the image's norm and activation to them if it has any. They are the
  // thread's own, so this adds no barrier. Zeros of the padding stay zeros.
  template <class T, int kThreads>
  __device__ void finish_loading(const Image& image, const TileOrigin& origin) {
    if (!image.statistics || image_chunk() >= image.pixel_chunks) return wait_for_copies();
    const int64_t first = (int64_t{origin.sample} * image.pixel_chunks + image_chunk()) * kChunk;
    Coefficients c[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) c[j] = coefficients_of(image.statistics[first + j], 1, 0);
    wait_for_copies();
    for_own_chunks<kThreads>(image, origin, [&](uint4* chunk, bool exists, unsigned) {
      if (!exists) return;
      using Vector = Packed<T, kChunk>;
      const Vector x = *reinterpret_cast<Vector*>(chunk);
      float values[kChunk];
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[j] = activated(x[j], c[j], image.slope);
      *reinterpret_cast<Vector*>(chunk) = Vector::of(values);
    });
  }

 private:
  __device__ static int image_chunk() { return blockIdx.y * kSlabChunks + threadIdx.x % kSlabChunks; }

  // Calls visit(chunk in the tile, whether the image has it, its offset in the sample) for this thread's share.
  template <int kThreads, class Visit>
  __device__ __forceinline__ void for_own_chunks(const Image& image, const TileOrigin& origin, Visit visit) {
    const auto place = [&](int row, int column) {
      const int y = image.y.source(origin.y + row - kHalo), x = image.x.source(origin.x + column - kHalo);
      const bool exists = (y | x) >= 0 && image_chunk() < image.pixel_chunks;
      const unsigned offset = exists ? (y * image.x.size + x) * image.pixel_chunks + image_chunk() : 0;
      visit(at(row, column, threadIdx.x % kSlabChunks), exists, offset);
    };
    // A thread goes down one column, which it has to place only once. The halo's two columns come after.
    constexpr int kPixelsAtOnce = kThreads / kSlabChunks, kRowsAtOnce = kPixelsAtOnce / kTileWidth;
    const int pixel = threadIdx.x / kSlabChunks % kPixelsAtOnce;  // the % tells the compiler its range
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) place(row + pixel / kTileWidth, kHalo + pixel % kTileWidth);
    for (int i = pixel; i < 2 * kHalo * kRows; i += kPixelsAtOnce) place(i / 2, i % 2 * (kColumns - 1));
  }
};

// Walks this block's tiles with two buffers: `load(buffer, origin)` for the next tile is in flight during
// `compute(buffer, origin)` for this one, and `finish(buffer, origin)` waits for it. The grid has no more blocks along
// x than there are tiles.
template <class Load, class Finish, class Compute>
__device__ __forceinline__ void stream_tiles(const Shape& shape, Load&& load, Finish&& finish, Compute&& compute) {
  const unsigned across = shape.tiles_across(), down = shape.tiles_down(), tiles = shape.tiles();
  const auto origin_of = [&](unsigned tile) {
    const unsigned band = tile / across;
    return TileOrigin{int(band / down), int(band % down) * kTileHeight, int(tile % across) * kTileWidth};
  };
  TileOrigin next = origin_of(blockIdx.x);
  load(0, next);
  for (unsigned tile = blockIdx.x, buffer = 0; tile < tiles; tile += gridDim.x, buffer ^= 1) {
    const TileOrigin current = next;
    finish(buffer, current);
    __syncthreads();  // this tile has arrived for everyone, and everyone has left the other buffer
    if (tile + gridDim.x < tiles) {
      next = origin_of(tile + gridDim.x);
      load(buffer ^ 1, next);
    }
    compute(buffer, current);
  }
}

// Blocks on the whole device at once, for a kernel whose registers allow `per_multiprocessor`.
inline int resident_blocks(int device, int per_multiprocessor, int shared_bytes) {
  constexpr int kReservedBytes = 1024;  // CUDA's own shared memory in each block
  const DeviceInfo& info = device_info(device);
  const int fitting = info.shared_per_multiprocessor / (shared_bytes + kReservedBytes);
  return info.multiprocessors * std::min(per_multiprocessor, fitting);
}

// Calls `body` with a value of the element type, and with the number of strips that a group spans as a constant.
template <class Body>
void with_variant(const Shape& shape, Body&& body) {
  const auto with_span = [&](auto zero) {
    if (shape.span() == 1) body(zero, std::integral_constant<int, 1>{});
    else body(zero, std::integral_constant<int, 2>{});
  };
  if (shape.dtype == Dtype::kBfloat16) with_span(__nv_bfloat16{});
  else with_span(__half{});
}

}  // namespace hitfast::conv
