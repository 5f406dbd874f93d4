// What the thin convolution's kernels share: loading both kinds of image, and packing weights into fragments.
#pragma once

#include <tensor_core.cuh>

#include "device.cuh"
#include "launch.cuh"
#include "thin_conv.h"

namespace hitfast::thin {

constexpr int kStrip = 16;            // pixels in one mma
constexpr int kColumns = 2 * kStrip;  // of a tile of the wide map
constexpr int kChunks = kMostWide / 8;
constexpr int kTapsAcross = 8;  // a row of the kernel, rounded up to the width of an mma

using Bits = uint16_t;  // an element that is only moved

// A pixel's 16-byte chunks are permuted by its column, so that the eight rows of an ldmatrix cover all 32 banks.
template <int kRows>
struct WideTile {
  uint4 chunks[kRows][kColumns][kChunks];

  __device__ uint4* at(int row, int column, int chunk) { return &chunks[row][column][chunk ^ (column & 7)]; }

  __device__ void start_loading(const Params& p, int sample, int top, int left) {
    const Extent& size = p.wide_size;
    const int pixel_chunks = size.channels / 8, chunk = threadIdx.x % kChunks;
    const uint4* image = static_cast<const uint4*>(p.wide) + int64_t(sample) * size.height * size.width * pixel_chunks;
    for (unsigned pixel = threadIdx.x / kChunks; pixel < kRows * kColumns; pixel += blockDim.x / kChunks) {
      const int row = pixel / kColumns, column = pixel % kColumns, y = top + row, x = left + column;
      const bool exists = size.holds(y, x) && chunk < pixel_chunks;
      const int offset = exists ? (y * size.width + x) * pixel_chunks + chunk : 0;
      copy_or_zero_async(at(row, column, chunk), image + offset, exists);
    }
  }
};

// The thin pixels under kRows x kColumns wide ones.
template <int kSide, int kStride, int kRows>
struct Footprint {
  static constexpr int kHeight = (kRows - 1) * kStride + kSide, kWidth = (kColumns - 1) * kStride + kTapsAcross;

  // Calls store(row, column, channels) for each. The loads of kInFlight pixels are issued before any is used.
  template <int kInFlight, class Store>
  __device__ __forceinline__ static void load(const Params& p, int sample, int top, int left, Store store) {
    const Bits* image = static_cast<const Bits*>(p.thin.data) + sample * p.thin.stride[0];
    const int channel_stride = p.thin.stride[1], row_stride = p.thin.stride[2], pixel_stride = p.thin.stride[3];
    for (unsigned first = threadIdx.x; first < kHeight * kWidth; first += kInFlight * blockDim.x) {
      Bits values[kInFlight][kMostThin];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned pixel = first + i * blockDim.x;
        const int y = top * kStride + pixel / kWidth - p.offset, x = left * kStride + pixel % kWidth - p.offset;
        const int channels = p.thin_size.holds(y, x) ? p.thin_size.channels : 0;
#pragma unroll
        for (int j = 0; j < kMostThin; ++j) {
          values[i][j] = j < channels ? image[y * row_stride + x * pixel_stride + j * channel_stride] : 0;
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned pixel = first + i * blockDim.x;
        if (pixel < kHeight * kWidth) store(pixel / kWidth, pixel % kWidth, values[i]);
      }
    }
  }
};

// The tiles of kRows x kColumns that cover the wide maps.
template <int kRows>
struct Tiles {
  Divisor down, across;
  int count;

  explicit Tiles(const Params& p)
      : down(ceil_div(p.wide_size.height, kRows)), across(ceil_div(p.wide_size.width, kColumns)) {
    count = p.samples * down.value * across.value;
  }

  // As many blocks as run at once, or fewer if that gives none of them more tiles.
  int blocks(int device, int per_multiprocessor) const {
    return ceil_div(count, ceil_div(count, device_info(device).multiprocessors * per_multiprocessor));
  }

  // Calls visit(sample, top, left) for this block's share.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for (int tile = blockIdx.x; tile < count; tile += gridDim.x) {
      const int band = across.quotient(tile), sample = down.quotient(band);
      visit(sample, int(band - sample * down.value) * kRows, int(tile - band * across.value) * kColumns);
    }
  }
};

struct Tap {
  int wide, thin, y, x;
};

// Element i of lane's fragment number `fragment` is the weight at Layout::tap(p, fragment, lane, i), or zero.
template <class Layout>
__global__ void pack_kernel(const __grid_constant__ Params p, Bits* packed) {
  const Tap tap = Layout::tap(p, blockIdx.x, threadIdx.x / 8, threadIdx.x % 8);
  const bool exists = tap.wide < p.wide_size.channels && tap.thin < p.thin_size.channels && tap.x < p.side;
  const Bits* weight = static_cast<const Bits*>(p.weight.data);
  packed[blockIdx.x * blockDim.x + threadIdx.x] = exists ? weight[p.weight.index(tap.wide, tap.thin, tap.y, tap.x)] : 0;
}

template <class Layout>
const uint4* pack(const Params& p, int fragments, void* workspace, Stream stream) {
  launch(pack_kernel<Layout>, {unsigned(fragments), 8 * kWarpSize}, stream, p, static_cast<Bits*>(workspace));
  return static_cast<const uint4*>(workspace);
}

// Calls `body` with a value of the element type, and with the side and the stride as constants.
template <class Body>
void with_variant(const Params& p, Body&& body) {
  const auto with_shape = [&](auto zero) {
    using std::integral_constant;
    if (p.side == 4) body(zero, integral_constant<int, 4>{}, integral_constant<int, 2>{});
    else if (p.stride == 2) body(zero, integral_constant<int, 7>{}, integral_constant<int, 2>{});
    else body(zero, integral_constant<int, 7>{}, integral_constant<int, 1>{});
  };
  if (p.dtype == Dtype::kBfloat16) with_shape(__nv_bfloat16{});
  else with_shape(__half{});
}

}  // namespace hitfast::thin
