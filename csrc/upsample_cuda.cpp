// Binds kernels/upsample.cu.
#include <algorithm>
#include <climits>

#include "binding.h"
#include "upsample.h"

namespace hitfast::upsample {
namespace {

// taps: channels-last [4 O, C, 3, 3]. edges: [4, 5 O, 2 C], or None.
void weights(Call& call, const Tensor& weight, const Tensor& taps, const Tensor& edges, bool transposed) {
  require(weight.ndim == 4 && taps.ndim == 4 && weight.dtype <= Dtype::kFloat16, "a weight must be a 4-D float");
  const int64_t outputs = weight.size[0], inputs = weight.size[1];
  require(outputs * inputs > 0 && outputs * inputs <= INT_MAX / 2, "a weight is empty or too large");
  Weights w{weight.strided(weight.dtype, {outputs, inputs, 5, 5}), weight.dtype, {}, int(outputs), int(inputs), taps.dtype};
  std::copy_n(weight.stride, 4, w.stride);
  w.taps = taps.channels_last().dense(taps.dtype, {4 * outputs, 3, 3, inputs});
  w.edges = edges.dense(taps.dtype, {4, 5 * outputs, 2 * inputs});
  fold_weights(w, transposed, call.stream);
}

// image: channels-last, with kBlock pixels in its channels. lines: [4, 2 N L, kTaps * channels].
template <void (*kRun)(const Frame&, bool, Stream), int kBlock, int kTaps>
void frame(Call& call, const Tensor& image, const Tensor& lines, bool transposed) {
  require(image.ndim == 4 && lines, "a frame needs a 4-D image and its lines");
  const int64_t samples = image.size[0], channels = image.size[1] / kBlock, height = image.size[2], width = image.size[3];
  const int64_t entries = 2 * samples * std::max(height, width);
  require(std::min(height, width) >= 2 && channels * element_size(image.dtype) % 16 == 0, "a frame has a wrong shape");
  require(entries * channels > 0 && 5 * entries * channels <= INT_MAX, "a frame is empty or too large");
  kRun({image.dtype, int(samples), int(height), int(width), int(channels),
        image.channels_last().dense(image.dtype, {samples, height, width, kBlock * channels}, 16),
        lines.dense(image.dtype, {4, entries, kTaps * channels}, 16)},
       transposed, call.stream);
}

const Export weights_export("cuda_upsample_weights", weights);
const Export read_export("cuda_read_frame", frame<read_frame, 1, 2>);
const Export mend_export("cuda_mend_frame", frame<mend_frame, 4, 5>);

}  // namespace
}  // namespace hitfast::upsample
