// Convolutions between an image of at most 4 channels ("thin") and a map of at most 64 ("wide"), on tensor cores.
//
// Wide pixel (y, x) and thin pixel (y * stride + ky - offset, x * stride + kx - offset) meet under weight[:, :, ky, kx].
// The three kernels each sum that product onto one of its factors, so any two are the third's derivatives.
// Pixels outside either image count as zeros.
#pragma once

#include "common.h"

namespace hitfast::thin {

constexpr int kMostThin = 4, kMostWide = 64;

struct Strided {
  void* data;
  int64_t stride[4];

  HOST_DEVICE int64_t index(int a, int b, int c, int d) const {
    return a * stride[0] + b * stride[1] + c * stride[2] + d * stride[3];
  }
};

struct Extent {
  int channels, height, width;

  HOST_DEVICE bool holds(int y, int x) const { return unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width); }
};

struct Params {
  Dtype dtype;               // of all three: bfloat16 or float16
  int side, stride, offset;  // (side, stride) is (7, 1), (7, 2) or (4, 2)
  int samples;
  Extent thin_size, wide_size;  // the wide channels are a multiple of 8
  Strided thin;                 // [N, thin channels, H, W]
  void* wide;                   // dense [N, H, W, wide channels]
  Strided weight;               // [wide channels, thin channels, side, side]
};

constexpr size_t kPackedWeightBytes = kMostWide * kMostThin * 7 * 8 * 2;  // the workspace of the next two
void widen(const Params& params, void* workspace, Stream stream);
void narrow(const Params& params, void* workspace, Stream stream);

size_t correlate_workspace(const Params& params, int device);  // bytes
void correlate(const Params& params, float* workspace, Stream stream);

}  // namespace hitfast::thin
