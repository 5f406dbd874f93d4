// The end of a ResNet's stem: max_pool2d(relu(x + bias), 3, stride 2, padding 1), on dense channels-last images.
#pragma once

#include "common.h"

namespace hitfast::relu_pool {

struct Params {
  Dtype dtype;
  int samples, height, width, channels;  // of x; the channels fill whole 16-byte vectors
  void *large, *small;                   // x and y, or their gradients
  uint8_t* winners;                      // like y: which of the nine pixels each value is, or none if it is zero
};

void forward(const Params& params, const void* bias, Stream stream);
void backward(const Params& params, Stream stream);

}  // namespace hitfast::relu_pool
