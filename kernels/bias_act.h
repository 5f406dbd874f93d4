// y = pad(activation(x + bias)) on channels-last images, in one pass. Either side may be packed in square blocks.
//
// Backward needs one bit of each value, the side of zero that it was on, so forward leaves just those bits. Given the
// bits, forward is linear and backward is its transpose: each is the other's derivative, to any order.
#pragma once

#include "padding.h"

namespace hitfast::bias_act {

// An image of `channels`, stored as [N, H / block, W / block, (row in block, column in block, channel)].
struct Blocks {
  void* data;
  int64_t sample;
  int row, pixel;  // strides, in elements
  int block_bits, channels;

  template <class T>
  HOST_DEVICE T* at(int n, int y, int x) const {
    const int low = (1 << block_bits) - 1, within = (((y & low) << block_bits) + (x & low)) * channels;
    return static_cast<T*>(data) + n * sample + int64_t(y >> block_bits) * row + int64_t(x >> block_bits) * pixel +
           within;
  }
};

struct Params {
  Dtype dtype;
  int samples, channels;
  int vector;  // channels in one access: 16 bytes' worth, an RGB pixel's 3, or 1
  PaddedAxis y, x;
  Blocks plain, padded;  // x and y, or their gradients
  float slope;           // of the activation below zero
  uint8_t* signs;        // [N, H, W, channels / vector], a bit set for each positive value. Null without an activation

  HOST_DEVICE int columns() const { return channels / vector; }
};

struct Bias {
  const void* data;  // may be null
  Dtype dtype;
  int64_t stride;
};

// Writes the signs too, unless they are given.
void forward(const Params& params, const Bias& bias, bool signs_given, Stream stream);

size_t bias_gradient_workspace(const Params& params, int device);  // bytes
// `bias_grad` and `workspace` may both be null. `addend`, unless its data is, is added to the gradient of x.
void backward(const Params& params, const Blocks& addend, float* bias_grad, float* workspace, Stream stream);

}  // namespace hitfast::bias_act
