// What surrounds the library's convolution when a doubling and a 5x5 convolution run as a 3x3 one on the small map.
//
// That convolution pads with zeros. Reflected padding adds to the two outermost pixels of the result along each side,
// which is one matrix product for each side: `lines` of the input, times the kernel's two outermost rows of taps.
// Sides are numbered top, bottom, left, right; depth counts inwards from a side; and L is the longer side.
#pragma once

#include "common.h"

namespace hitfast::upsample {

struct Weights {
  void* weight;  // [O, C, 5, 5]
  Dtype weight_dtype;
  int64_t stride[4];
  int outputs, inputs;
  Dtype dtype;
  void* taps;   // dense [row in block, column in block, O, 3, 3, C]
  void* edges;  // dense [side, tap along it, O, depth of the tap, C], or null
};

// From the weight to the other two, or from their gradients to its own.
void fold_weights(const Weights& weights, bool transposed, Stream stream);

struct Frame {
  Dtype dtype;
  int samples, height, width, channels;  // of the small map; the channels fill whole 16-byte vectors
  void* image;                           // dense and channels-last
  void* lines;
};

// image: the input. lines: [side, N, depth of the result, L, depth of the tap, C].
// Writes the lines, or if `transposed` adds them to the image.
void read_frame(const Frame& frame, bool transposed, Stream stream);

// image: the result, packed in 2x2 blocks. lines: the products, [side, N, depth of the result, L, tap along, O].
// Adds the lines to the image, or if `transposed` writes the lines.
void mend_frame(const Frame& frame, bool transposed, Stream stream);

}  // namespace hitfast::upsample
