// The weight and bias gradients of the grouped convolution. An mma sums over the 16 pixels of a row, into 16 output
// by 8 input channels of one tap. A warp keeps all nine taps in registers across all of its block's tiles.
#include "conv_tile.cuh"
#include "partial_sums.cuh"

namespace hitfast::conv {
namespace {

// A warp for each pair of an output strip and an input strip of the same group.
HOST_DEVICE constexpr int threads(int span) { return kSlabStrips * span * kWarpSize; }
// Eight warps a multiprocessor and no more, since each further block writes a whole partial gradient.
HOST_DEVICE constexpr int blocks_per_multiprocessor(int span) { return 2 / span; }

struct Stage {
  Tile<1> x;
  Tile<0> grad_y;
};

// One block's partial gradient is the weight's as [C, kTaps, group_width], then the bias's.
HOST_DEVICE int partial_size(const Shape& shape) { return shape.weights() + shape.channels; }

template <class T>
struct StripSums {
  float weight[kTaps][2][4] = {};
  float bias[4] = {};

  __device__ void add(Stage& stage, int output_chunk, int input_chunk) {
    constexpr unsigned kOnes = std::is_same_v<T, __half> ? 0x3c003c00 : 0x3f803f80;
    const int lane = threadIdx.x % kWarpSize;
    uint4 grad_y[3];  // the last three rows, each as channels by pixels
#pragma unroll
    for (int row = 0; row < kTileHeight + 2; ++row) {
      if (row < kTileHeight) {
        const int pixel = lane % 8 + lane / 16 * 8;
        grad_y[row % 3] = load_matrices<true>(stage.grad_y.at(row, pixel, output_chunk + lane / 8 % 2));
        mma<T>(bias, grad_y[row % 3], kOnes, kOnes);
      }
#pragma unroll
      for (int kx = 0; kx < 3; ++kx) {
        const uint4 x = load_matrices<true>(stage.x.at(row, lane % 16 + kx, input_chunk + lane / 16));
#pragma unroll
        for (int ky = 0; ky < 3; ++ky) {
          if (row < ky || row - ky >= kTileHeight) continue;
          mma<T>(weight[ky * 3 + kx][0], grad_y[(row - ky) % 3], x.x, x.y);
          mma<T>(weight[ky * 3 + kx][1], grad_y[(row - ky) % 3], x.z, x.w);
        }
      }
    }
  }

  // Products of channels from different groups are dropped here.
  __device__ void store(float* partial, const Shape& shape, int first_output, int first_input) const {
    const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const int output = first_output + g + part * 8;
      if (t == 0 && first_input == first_output) partial[shape.weights() + output] = bias[2 * part];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int within_group = first_input + half * 8 + 2 * t - (output & -shape.group_width);
        if (unsigned(within_group) >= unsigned(shape.group_width)) continue;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          float* pair = partial + (output * kTaps + tap) * shape.group_width + within_group;
          *reinterpret_cast<float2*>(pair) = make_float2(weight[tap][half][2 * part], weight[tap][half][2 * part + 1]);
        }
      }
    }
  }
};

// Grid: (blocks_per_slab, slabs). partials: [blocks_per_slab, partial_size].
template <class T, int kSpan>
__global__ void __launch_bounds__(threads(kSpan), blocks_per_multiprocessor(kSpan))
    partial_gradients_kernel(Shape shape, Image x, Image grad_y, float* partials) {
  Stage* stages = shared_memory<Stage>();
  const int warp = threadIdx.x / kWarpSize;
  const int output_strip = warp / kSpan, input_strip = output_strip / kSpan * kSpan + warp % kSpan;
  const int first_output = blockIdx.y * kSlab + output_strip * kStrip;
  const bool has_strip = first_output < shape.channels;

  StripSums<T> sums;
  const auto load = [&](int buffer, const TileOrigin& origin) {
    stages[buffer].x.template start_loading<threads(kSpan)>(x, origin);
    stages[buffer].grad_y.template start_loading<threads(kSpan)>(grad_y, origin);
  };
  const auto finish = [&](int buffer, const TileOrigin& origin) {
    stages[buffer].x.template finish_loading<T, threads(kSpan)>(x, origin);
  };
  stream_tiles(shape, load, finish, [&](int buffer, const TileOrigin&) {
    if (has_strip) sums.add(stages[buffer], output_strip * kStripChunks, input_strip * kStripChunks);
  });
  float* partial = partials + int64_t(blockIdx.x) * partial_size(shape);
  if (has_strip) sums.store(partial, shape, first_output, blockIdx.y * kSlab + input_strip * kStrip);
}

struct StoreParameters {
  Shape shape;
  Parameter weight, bias;

  __device__ void operator()(int index, float value) const {
    if (index >= shape.weights()) {
      if (bias.data) store_float(bias.data, bias.dtype, (index - shape.weights()) * bias.stride[0], value);
    } else if (weight.data) {
      const int input = index % shape.group_width, tap = index / shape.group_width % kTaps;
      store_float(weight.data, weight.dtype, weight.offset(index / shape.group_width / kTaps, input, tap), value);
    }
  }
};

constexpr int kSharedBytes = 2 * sizeof(Stage);

int partial_count(const Shape& shape, int device) {
  return blocks_per_slab(shape, resident_blocks(device, blocks_per_multiprocessor(shape.span()), kSharedBytes));
}

}  // namespace

size_t parameter_gradients_workspace(const Shape& shape, int device) {
  return sizeof(float) * partial_count(shape, device) * partial_size(shape);
}

void parameter_gradients(const Shape& shape, const Input& x, const void* grad_y, const Parameter& grad_weight,
                         const Parameter& grad_bias, void* workspace, Stream stream) {
  const int blocks = partial_count(shape, stream.device);
  const LaunchShape grid{dim3(blocks, shape.slabs()), dim3(threads(shape.span())), kSharedBytes};
  float* partials = static_cast<float*>(workspace);
  with_variant(shape, [&](auto zero, auto span) {
    launch(partial_gradients_kernel<decltype(zero), decltype(span)::value>, grid, stream, shape,
           padded_image(x, shape, shape.padding), padded_image({grad_y}, shape, Padding::kZeros), partials);
  });
  sum_partials(partials, blocks, partial_size(shape), StoreParameters{shape, grad_weight, grad_bias}, stream);
}

}  // namespace hitfast::conv
