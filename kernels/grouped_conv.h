// A grouped 3x3 convolution of stride 1 that keeps size and channel count, on channels-last bf16 or fp16.
//
// With few channels in a group there is little arithmetic for each byte, so the aim is to move every byte once.
// A block streams tiles of pixels by kSlab channels. Each of its warps keeps the weights of one strip of kStrip
// channels in registers; groups narrower than a strip are multiplied as one block-diagonal matrix.
#pragma once

#include <algorithm>

#include "norm.h"
#include "padding.h"

namespace hitfast::conv {

constexpr int kTaps = 9;
constexpr int kTileHeight = 8, kTileWidth = 16;
constexpr int kSlab = 64;   // 128 bytes of a pixel, a whole cache line
constexpr int kStrip = 16;  // the depth of one mma

struct Shape {
  int samples, height, width, channels;
  int group_width;  // 4, 8, 16 or 32
  Dtype dtype;
  Padding padding;

  HOST_DEVICE int strips() const { return channels / kStrip; }
  HOST_DEVICE int span() const { return ceil_div(group_width, kStrip); }  // input strips that an output strip reads
  HOST_DEVICE int tiles_across() const { return ceil_div(width, kTileWidth); }
  HOST_DEVICE int tiles_down() const { return ceil_div(height, kTileHeight); }
  HOST_DEVICE int tiles() const { return samples * tiles_down() * tiles_across(); }
  HOST_DEVICE int weights() const { return channels * kTaps * group_width; }
  int slabs() const { return ceil_div(channels, kSlab); }
};

// A parameter or its gradient, in any float dtype and with any strides. `data` is null for one that is absent.
struct Parameter {
  void* data;
  Dtype dtype;
  int64_t stride[4];  // weight: [C, group_width, 3, 3]; bias: [C]

  HOST_DEVICE int64_t offset(int output, int input, int tap) const {
    return output * stride[0] + input * stride[1] + tap / 3 * stride[2] + tap % 3 * stride[3];
  }
};

// An input, to be read as activation(instance_norm(data)) if it comes with that norm's statistics.
struct Input {
  const void* data;
  const Statistics* statistics;  // [N, C], or null
  float slope;                   // of the activation below zero
};

// Blocks for each slab: as many as the device holds at once, or fewer if that gives none of them more tiles.
inline int blocks_per_slab(const Shape& shape, int resident_blocks) {
  const int tiles_each = ceil_div(shape.tiles(), std::max(1, resident_blocks / shape.slabs()));
  return ceil_div(shape.tiles(), tiles_each);
}

// `packed` is [2, strips, kTaps, span, 32, 8]: the weights as mma operands, for forward and for input_gradient.
void pack_weights(const Shape& shape, const Parameter& weight, void* packed, Stream stream);
void forward(const Shape& shape, const Input& x, const void* packed, const Parameter& bias, void* y, Stream stream);
void input_gradient(const Shape& shape, const void* grad_y, const void* packed, void* grad_x, Stream stream);

size_t parameter_gradients_workspace(const Shape& shape, int device);  // bytes
void parameter_gradients(const Shape& shape, const Input& x, const void* grad_y, const Parameter& grad_weight,
                         const Parameter& grad_bias, void* workspace, Stream stream);

}  // namespace hitfast::conv
