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
constexpr int kNowhere = -1;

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
  switch (padding) {
    case Padding::kReflect: return {size, 1, size - 2};
    case Padding::kReplicate: return {size, 0, size - 1};
    case Padding::kCircular: return {size, size - 1, 0};
    default: return {size, kNowhere, kNowhere};
  }
}

struct Image {
  const uint4* chunks;  // [N, H, W, C / kChunk]
  Axis y, x;
  int pixel_chunks;
};

inline Image padded_image(const void* data, const Shape& shape, Padding padding) {
  return {static_cast<const uint4*>(data), padded_axis(shape.height, padding), padded_axis(shape.width, padding),
          shape.channels / kChunk};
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
    const int chunk = threadIdx.x % kSlabChunks, image_chunk = blockIdx.y * kSlabChunks + chunk;
    const uint4* sample = image.chunks + int64_t{origin.sample} * image.y.size * image.x.size * image.pixel_chunks;
    const auto copy = [&](int row, int column) {
      const int y = image.y.source(origin.y + row - kHalo), x = image.x.source(origin.x + column - kHalo);
      const bool exists = (y | x) >= 0 && image_chunk < image.pixel_chunks;
      const unsigned offset = exists ? (y * image.x.size + x) * image.pixel_chunks + image_chunk : 0;
      copy_or_zero_async(at(row, column, chunk), sample + offset, exists);
    };
    // A thread goes down one column, which it has to place only once. The halo's two columns come after.
    constexpr int kPixelsAtOnce = kThreads / kSlabChunks, kRowsAtOnce = kPixelsAtOnce / kTileWidth;
    const int pixel = threadIdx.x / kSlabChunks % kPixelsAtOnce;  // the % tells the compiler its range
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) copy(row + pixel / kTileWidth, kHalo + pixel % kTileWidth);
    for (int i = pixel; i < 2 * kHalo * kRows; i += kPixelsAtOnce) copy(i / 2, i % 2 * (kColumns - 1));
  }
};

// Walks this block's tiles with two buffers: `load(buffer, origin)` for the next tile is in flight during
// `compute(buffer, origin)` for this one. The grid has no more blocks along x than there are tiles.
template <class Load, class Compute>
__device__ __forceinline__ void stream_tiles(const Shape& shape, Load&& load, Compute&& compute) {
  const unsigned across = shape.tiles_across(), down = shape.tiles_down(), tiles = shape.tiles();
  const auto origin_of = [&](unsigned tile) {
    const unsigned band = tile / across;
    return TileOrigin{int(band / down), int(band % down) * kTileHeight, int(tile % across) * kTileWidth};
  };
  TileOrigin next = origin_of(blockIdx.x);
  load(0, next);
  for (unsigned tile = blockIdx.x, buffer = 0; tile < tiles; tile += gridDim.x, buffer ^= 1) {
    const TileOrigin current = next;
    wait_for_copies();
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
