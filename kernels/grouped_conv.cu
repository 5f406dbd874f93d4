// The forward pass and the input gradient of the grouped convolution: one kernel, with two sets of packed weights.
// An mma multiplies 16 pixels of a row by 16 input channels into 8 output channels.
#include "conv_tile.cuh"
#include "launch.cuh"

namespace hitfast::conv {
namespace {

constexpr int kThreads = kSlabStrips * kWarpSize;
constexpr int kPackThreads = 256;
constexpr int kLaneChannels = 4;  // of each output pixel

// What the registers allow: a span of 2 doubles the weights that a warp holds.
HOST_DEVICE constexpr int blocks_per_multiprocessor(int span) { return span == 1 ? 4 : 3; }

HOST_DEVICE int fragments_per_direction(const Shape& shape) {
  return shape.strips() * kTaps * shape.span() * kWarpSize;
}

// Grid: (fragments, 2 directions). A fragment is one lane's B operands for the two halves of an output strip.
// Output channels are dealt to the halves in pairs, so that a lane's results are four neighbours: one 8-byte store.
template <class T>
__global__ void __launch_bounds__(kPackThreads) pack_kernel(Shape shape, Parameter weight, Packed<T, 8>* packed) {
  const int fragment = blockIdx.x * kPackThreads + threadIdx.x;
  if (fragment >= fragments_per_direction(shape)) return;
  const bool transposed = blockIdx.y == 1;
  const int span = shape.span(), g = fragment % kWarpSize / 4, t = fragment % 4, operand = fragment / kWarpSize;
  const int strip = operand / span / kTaps, input_strip = strip / span * span + operand % span;
  const int tap = transposed ? kTaps - 1 - operand / span % kTaps : operand / span % kTaps;
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int to = strip * kStrip + g / 2 * kLaneChannels + i / 4 * 2 + g % 2;
    const int from = input_strip * kStrip + 2 * t + i / 2 % 2 * 8 + i % 2;
    const int output = transposed ? from : to, input = transposed ? to : from;
    const int within_group = input - (output & -shape.group_width);
    const int64_t at = weight.offset(output, within_group, tap);
    values[i] = unsigned(within_group) < unsigned(shape.group_width) ? load_float(weight.data, weight.dtype, at) : 0.f;
  }
  packed[blockIdx.y * fragments_per_direction(shape) + fragment] = Packed<T, 8>::of(values);
}

struct Convolution {
  Shape shape;
  Image input;
  // Reflected and replicated padding is a copy of pixels inside the image, so its gradient belongs to those pixels.
  // For the input gradient these axes name them; otherwise they name none.
  Axis fold_y, fold_x;
  const uint4* fragments;
  Parameter bias;
  void* output;
};

// One row of a tile by one strip of output channels.
struct Row {
  float half[2][4];
};

// Along one axis: a position in the tile, and the tap that multiplies it.
struct Term {
  int source, tap;
  int only_for;  // the one output position that takes it, or kNowhere for all
};

// Terms 0 to 2 are the ordinary taps of the output at `position`. Terms 3 and 4 are the only taps of the padding
// before and after the image that reach inside it.
__device__ __forceinline__ Term term(int index, const Axis& fold, int origin, int position) {
  if (index < 3) return {position + index, index, kNowhere};
  const int receiver = index == 3 ? fold.before : fold.after, edge = index == 3 ? 0 : fold.size - 1;
  return {edge - origin + 1, index == 3 ? 2 : 0, receiver - origin};
}

template <class T, int kSpan>
struct StripWeights {
  uint4 fragment[kTaps][kSpan];
  int chunk;  // the first that this lane points ldmatrix at

  __device__ uint4 load_pixels(Tile<1>& tile, int row, int column, int part) const {
    return load_matrices(tile.at(row, column, chunk + part * kStripChunks));
  }

  __device__ void multiply(Row& sums, const uint4& pixels, int tap, int part) const {
    mma<T>(sums.half[0], pixels, fragment[tap][part].x, fragment[tap][part].y);
    mma<T>(sums.half[1], pixels, fragment[tap][part].z, fragment[tap][part].w);
  }

  // Adds the padding's gradient to the pixels of one row that it was copied from, still in float32.
  __device__ void fold_padding(Row& sums, Tile<1>& tile, const Convolution& conv, const TileOrigin& origin,
                               int row) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int vertical = 0; vertical < 5; ++vertical) {
      const Term y = term(vertical, conv.fold_y, origin.y, row);
      if (vertical >= 3 && y.only_for != row) continue;
#pragma unroll
      for (int horizontal = vertical < 3 ? 3 : 0; horizontal < 5; ++horizontal) {
        const Term x = term(horizontal, conv.fold_x, origin.x, lane % kTileWidth);
        if (horizontal >= 3 && unsigned(x.only_for) >= kTileWidth) continue;
#pragma unroll
        for (int part = 0; part < kSpan; ++part) {
          uint4 pixels = load_pixels(tile, y.source, x.source, part);
          if (horizontal >= 3 && x.only_for != lane / 4) pixels.x = pixels.z = 0;
          if (horizontal >= 3 && x.only_for != lane / 4 + 8) pixels.y = pixels.w = 0;
          multiply(sums, pixels, y.tap * 3 + x.tap, part);
        }
      }
    }
  }
};

template <class T>
__device__ __forceinline__ void store_row(const Row& sums, T* first_pixel, int pixel_stride, int pixels_left) {
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const int pixel = threadIdx.x % kWarpSize / 4 + part * 8;
    const float values[] = {sums.half[0][2 * part], sums.half[0][2 * part + 1], sums.half[1][2 * part],
                            sums.half[1][2 * part + 1]};
    using Channels = Packed<T, kLaneChannels>;
    if (pixel < pixels_left) *reinterpret_cast<Channels*>(first_pixel + pixel * pixel_stride) = Channels::of(values);
  }
}

// Grid: (blocks_per_slab, slabs).
template <class T, int kSpan>
__global__ void __launch_bounds__(kThreads, blocks_per_multiprocessor(kSpan)) convolve_kernel(Convolution conv) {
  const Shape& shape = conv.shape;
  Tile<1>* tiles = shared_memory<Tile<1>>();
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const bool has_strip = int(blockIdx.y) * kSlabStrips + warp < shape.strips();  // if not, the warp only helps to load
  const int strip = has_strip ? blockIdx.y * kSlabStrips + warp : 0;
  const int channel = strip * kStrip + lane % 4 * kLaneChannels;

  StripWeights<T, kSpan> weights;
  weights.chunk = warp / kSpan * kSpan * kStripChunks + lane / kTileWidth;
#pragma unroll
  for (int i = 0; i < kTaps * kSpan; ++i) {
    weights.fragment[i / kSpan][i % kSpan] = conv.fragments[(strip * kTaps * kSpan + i) * kWarpSize + lane];
  }
  Row bias = {};
  if (conv.bias.data) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      float(&half)[4] = bias.half[i / 2];
      half[i % 2] = half[i % 2 + 2] = load_float(conv.bias.data, conv.bias.dtype, (channel + i) * conv.bias.stride[0]);
    }
  }

  const auto load = [&](int buffer, const TileOrigin& origin) {
    tiles[buffer].template start_loading<kThreads>(conv.input, origin);
  };
  const auto finish = [&](int buffer, const TileOrigin& origin) {
    tiles[buffer].template finish_loading<T, kThreads>(conv.input, origin);
  };
  stream_tiles(shape, load, finish, [&](int buffer, const TileOrigin& origin) {
    if (!has_strip) return;
    const int rows = min(kTileHeight, shape.height - origin.y);
    const bool folds = conv.fold_y.lands_in(origin.y, kTileHeight) || conv.fold_x.lands_in(origin.x, kTileWidth);
    const int64_t first_pixel = (int64_t(origin.sample) * shape.height + origin.y) * shape.width + origin.x;
    T* output = static_cast<T*>(conv.output) + first_pixel * shape.channels + channel;

    // An input row is read from shared memory once, for all three output rows that it belongs to.
    Row sums[3] = {bias, bias, bias};  // by vertical tap
#pragma unroll 1
    for (int row = 0; row < rows + 2; ++row) {
#pragma unroll
      for (int i = 0; i < 3 * kSpan; ++i) {
        const int kx = i / kSpan, part = i % kSpan;
        const uint4 pixels = weights.load_pixels(tiles[buffer], row, lane % kTileWidth + kx, part);
#pragma unroll
        for (int ky = 2; ky >= 0; --ky) weights.multiply(sums[ky], pixels, ky * 3 + kx, part);
      }
      if (row >= 2) {
        if (folds) weights.fold_padding(sums[2], tiles[buffer], conv, origin, row - 2);
        store_row(sums[2], output, shape.channels, shape.width - origin.x);
        output += shape.width * shape.channels;
      }
      sums[2] = sums[1];
      sums[1] = sums[0];
      sums[0] = bias;
    }
  });
}

void convolve(const Convolution& conv, Stream stream) {
  constexpr int kSharedBytes = 2 * sizeof(Tile<1>);
  const Shape& shape = conv.shape;
  const int resident = resident_blocks(stream.device, blocks_per_multiprocessor(shape.span()), kSharedBytes);
  const LaunchShape grid{dim3(blocks_per_slab(shape, resident), shape.slabs()), kThreads, kSharedBytes};
  with_variant(shape, [&](auto zero, auto span) {
    launch(convolve_kernel<decltype(zero), decltype(span)::value>, grid, stream, conv);
  });
}

}  // namespace

void pack_weights(const Shape& shape, const Parameter& weight, void* packed, Stream stream) {
  const LaunchShape grid{dim3(ceil_div(fragments_per_direction(shape), kPackThreads), 2), kPackThreads};
  with_variant(shape, [&](auto zero, auto) {
    using T = decltype(zero);
    launch(pack_kernel<T>, grid, stream, shape, weight, static_cast<Packed<T, 8>*>(packed));
  });
}

void forward(const Shape& shape, const Input& x, const void* packed, const Parameter& bias, void* y, Stream stream) {
  const Axis no_fold = padded_axis(0, Padding::kZeros);
  convolve({shape, padded_image(x, shape, shape.padding), no_fold, no_fold, static_cast<const uint4*>(packed), bias, y},
           stream);
}

void input_gradient(const Shape& shape, const void* grad_y, const void* packed, void* grad_x, Stream stream) {
  // The adjoint of a circular convolution is circular, and so needs no fold.
  const bool circular = shape.padding == Padding::kCircular;
  const Image input = padded_image({grad_y}, shape, circular ? Padding::kCircular : Padding::kZeros);
  const Padding fold = circular ? Padding::kZeros : shape.padding;
  const uint4* fragments = static_cast<const uint4*>(packed) + fragments_per_direction(shape);
  convolve({shape, input, padded_axis(shape.height, fold), padded_axis(shape.width, fold), fragments, {}, grad_x},
           stream);
}

}  // namespace hitfast::conv
