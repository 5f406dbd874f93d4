// Binds the kernels of kernels/thin_conv.h. All three take the same arguments, and write a different one.
#include <climits>

#include "binding.h"
#include "thin_conv.h"

namespace hitfast::thin {
namespace {

Extent extent_of(const Tensor& image) {
  int64_t span = 0;
  for (int axis = 1; axis < 4; ++axis) span += image.size[axis] * image.stride[axis];
  require(span <= INT_MAX && image.size[2] * image.size[3] <= INT_MAX, "an image is too large");
  return {int(image.size[1]), int(image.size[2]), int(image.size[3])};
}

Strided strided(const Tensor& t) { return {t.data, {t.stride[0], t.stride[1], t.stride[2], t.stride[3]}}; }

Params read_params(const Tensor& thin, const Tensor& wide, const Tensor& weight, int stride, int offset) {
  require(thin.ndim == 4 && wide.ndim == 4 && weight.ndim == 4, "a thin convolution takes 4-D operands");
  require(thin.dtype == Dtype::kBfloat16 || thin.dtype == Dtype::kFloat16, "a thin convolution takes half precision");
  const int64_t samples = thin.size[0], side = weight.size[2];
  require((side == 7 && stride == 1) || ((side == 7 || side == 4) && stride == 2), "no kernel has this side and stride");
  require(offset >= 0 && offset <= 16, "a thin convolution's offset is out of range");
  const Extent narrow = extent_of(thin), broad = extent_of(wide);
  for (const Extent& size : {narrow, broad}) {
    const int64_t pixels = samples * size.height * size.width;
    require(size.channels > 0 && pixels > 0 && pixels <= INT_MAX, "an image is empty or too large");
  }
  require(narrow.channels <= kMostThin && broad.channels <= kMostWide && broad.channels % 8 == 0,
          "a thin convolution has the wrong number of channels");
  weight.strided(thin.dtype, {broad.channels, narrow.channels, side, side});
  void* pixels = wide.channels_last().dense(thin.dtype, {samples, broad.height, broad.width, broad.channels}, 16);
  return {thin.dtype, int(side), stride, offset, int(samples), narrow, broad, strided(thin), pixels, strided(weight)};
}

template <void (*kRun)(const Params&, void*, Stream)>
void convolve(Call& call, const Tensor& thin, const Tensor& wide, const Tensor& weight, int stride, int offset) {
  kRun(read_params(thin, wide, weight, stride, offset), call.workspace(kPackedWeightBytes), call.stream);
}

void run_correlate(Call& call, const Tensor& thin, const Tensor& wide, const Tensor& weight, int stride, int offset) {
  const Params p = read_params(thin, wide, weight, stride, offset);
  correlate(p, static_cast<float*>(call.workspace(correlate_workspace(p, call.stream.device))), call.stream);
}

const Export widen_export("cuda_thin_widen", convolve<widen>);
const Export narrow_export("cuda_thin_narrow", convolve<narrow>);
const Export correlate_export("cuda_thin_correlate", run_correlate);

}  // namespace
}  // namespace hitfast::thin
