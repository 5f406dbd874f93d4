// The norm family on the CPU, forward and backward. The scale and shift are float32.
//
// A thread sums a tile and maps it at once, while it is still in cache. Only when threads must share a channel, or
// channels share their statistics, do all the sums come first. The inner loops run over whatever is contiguous: a
// pixel's channels, or a row of one channel.
#include <omp.h>

#include "half.h"
#include "norm_binding.h"
#include "vector_width.h"

namespace hitfast {
namespace {

constexpr int kLanes = 64;                     // channels of a channels-last tile; partial sums of a planar one
constexpr int kLongestStaged = 512;            // values of a run that are converted at a time
constexpr int kRunsPerFlush = 16;              // float32 sums this short lose next to nothing
constexpr int64_t kElementsPerThread = 16384;  // fewer are not worth waking a thread for

enum class Phase { kFused, kSum, kApply };

struct Job {
  const NormParams& p;
  int groups, chunks, chunk_pixels;
  Divisor width;
  Sums* parts;        // [samples, channels, chunks], between the two phases
  Sums* sample_sums;  // [samples], if channels share their statistics
};

float gamma_of(const NormParams& p, int sample, int channel) {
  return p.gamma.data ? p.scale_offset + static_cast<const float*>(p.gamma.data)[p.gamma.index(sample, channel)] : 1;
}

// Leaves the total in the first lane.
void add_lanes(double (&lanes)[kLanes]) {
#pragma GCC unroll 8
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
}

// An Element is float, or uint16_t for both 16-bit formats, whose runs are converted on their way in and out.
template <class Element, bool kChannelsLast, bool kBackward>
class Tile {
  static constexpr bool kConverts = !std::is_same_v<Element, float>;
  static constexpr int kWidth = kChannelsLast ? kLanes : 1;

  const Job& job;
  const NormParams& p;
  int sample, chunk, first_channel, start, stop;
  int together = 1;  // pixels in a channels-last run: several, if they have few channels and lie side by side
  MapView second;    // backward: the gradient, folded if it has a halo to fold
  Sums sums[kWidth];
  alignas(64) float mean[kWidth], scale[kWidth], shift[kWidth], grad_slope[kWidth], grad_shift[kWidth];
  alignas(64) mutable float staged[3][kConverts ? kLongestStaged : 1];

 public:
  Tile(const Job& job, int sample, int group, int chunk)
      : job(job), p(job.p), sample(sample), chunk(chunk), first_channel(group * kWidth), second(p.second) {
    start = chunk * job.chunk_pixels;
    stop = std::min(start + job.chunk_pixels, p.height * p.width);
    // x's gradient has room for the folded one, and is computed from it in place.
    if (kBackward && p.residual_grad.data) second = p.residual_grad;
    else if (kBackward && p.pad && p.reflect) second = p.out;
    const auto dense = [&](const MapView& view) { return !view.data || view.pixel == p.channels; };
    if (kChannelsLast && dense(p.x) && dense(p.second) && dense(second) && dense(p.out)) {
      together = std::max(1, kLanes / p.channels);
    }
  }

  void run(Phase phase) {
    const int64_t entry = int64_t(sample) * p.channels + first_channel;
    if (phase != Phase::kApply) {
      if (second.data != p.second.data) fold_gradient();
      for (int k = 0; kBackward && k < channels(); ++k) keep(k, coefficients(k, p.statistics[entry + k]));
      if (!kChannelsLast && stop - start <= 4 * kLanes) sum_few();
      else sum();
    }
    for (int k = 0; k < channels(); ++k) {
      Sums* parts = job.parts + (phase == Phase::kFused ? 0 : (entry + k) * job.chunks);
      if (phase == Phase::kSum) parts[chunk] = sums[k];
      if (phase == Phase::kApply) sums[k] = add_up<kBackward>(job.chunks, [&](int i) { return parts[i]; });
      if (phase != Phase::kSum) finish(k, p.statistics[entry + k]);
    }
    if (phase == Phase::kSum) return;
    if (kBackward) apply_backward();
    else if (second.data) apply_forward<true>();
    else apply_forward<false>();
    if (!kBackward && p.pad) write_halo();
  }

 private:
  static constexpr int own(int i) { return kChannelsLast ? i : 0; }  // where a run's element finds its coefficients

  int channels() const { return kChannelsLast ? std::min(kWidth, p.channels - first_channel) : 1; }

  Element* origin(const MapView& view) const { return view.origin<Element>(sample, first_channel); }

  // A run as floats. Each operand that is in use at one time needs a slot of its own.
  const float* read(const Element* run, int length, int slot) const {
    if constexpr (kConverts) return widen(p.dtype, run, staged[slot], length), staged[slot];
    else return run;
  }

  // run[i] = value(i)
  template <class Value>
  void write(Element* run, int length, Value value) const {
    float* to = kConverts ? staged[2] : reinterpret_cast<float*>(run);
#pragma omp simd
    for (int i = 0; i < length; ++i) to[i] = value(i);
    if constexpr (kConverts) narrow(p.dtype, to, run, length);
  }

  // body(h, w, length) for each contiguous run of at most `longest` elements.
  template <class Body>
  void for_each_run(int longest, Body body) const {
    const int across = channels();
    if (kConverts) longest = std::min(longest, kLongestStaged);
    for (int h = job.width.quotient(start); h * p.width < stop; ++h) {
      const int end = std::min(p.width, stop - h * p.width);
      for (int w = std::max(0, start - h * p.width); w < end; w += kChannelsLast ? together : longest) {
        // The usual lengths, as constants, unroll into whole vectors.
        const int length = kChannelsLast ? across * std::min(together, end - w) : std::min(longest, end - w);
        if (kConverts) body(h, w, length);
        else if (length == 64) body(h, w, 64);
        else if (length == 32) body(h, w, 32);
        else if (length == 16) body(h, w, 16);
        else body(h, w, length);
      }
    }
  }

  // body(h, w, halo_h, halo_w, length) for each run of the interior and each place in the halo that reflects it.
  template <class Body>
  void for_each_reflection(Body body) const {
    const int across = channels(), pad = p.pad, width = p.width;
    for (int h = job.width.quotient(start); h * width < stop; ++h) {
      const int first = std::max(0, start - h * width), end = std::min(width, stop - h * width);
      const int halo_h = h + mirror_offset(h, p.height, pad);
      for (int w = first; halo_h != h && w < end; w += kChannelsLast ? 1 : kLongestStaged) {
        body(h, w, halo_h, w, kChannelsLast ? across : std::min(kLongestStaged, end - w));
      }
      const auto reflect_column = [&](int w, int halo_w) {
        if (w < first || w >= end) return;
        body(h, w, h, halo_w, across);
        if (halo_h != h) body(h, w, halo_h, halo_w, across);
      };
      for (int i = 1; i <= pad; ++i) reflect_column(i, -i), reflect_column(width - 1 - i, width - 1 + i);
    }
  }

  void fold_gradient() const {
    const Element* grad = origin(p.second);
    Element* folded = origin(second);
    for_each_run(p.width, [&](int h, int w, int length) {
      std::copy_n(grad + p.second.offset(h, w), length, folded + second.offset(h, w));
    });
    if (!p.pad || !p.reflect) return;
    for_each_reflection([&](int h, int w, int halo_h, int halo_w, int length) {
      Element* to = folded + second.offset(h, w);
      const float *own = read(to, length, 0), *reflected = read(grad + p.second.offset(halo_h, halo_w), length, 1);
      write(to, length, [&](int i) { return own[i] + reflected[i]; });
    });
  }

  void write_halo() const {
    Element* y = origin(p.out);
    const bool reflect = p.reflect;
    for_each_reflection([&](int h, int w, int halo_h, int halo_w, int length) {
      const Element* from = y + p.out.offset(h, w);
      Element* to = y + p.out.offset(halo_h, halo_w);
#pragma omp simd
      for (int i = 0; i < length; ++i) to[i] = reflect ? from[i] : 0;
    });
  }

  // The mean of up to 8 values spread over the tile: even an outlier among them leaves it near enough to the mean.
  void choose_pivots(const Element* x) {
    const int count = std::min(8, stop - start), spacing = (stop - start) / count;
    const auto at = [&](int pixel, int slot) {
      const int h = job.width.quotient(pixel);
      return read(x + p.x.offset(h, pixel - h * p.width), channels(), slot);
    };
    const float* leading = at(start, 0);
    for (int k = 0; k < channels(); ++k) mean[own(k)] = 0;
    for (int n = 1; n < count; ++n) {
      const float* values = at(start + n * spacing, 1);
#pragma omp simd
      for (int k = 0; k < channels(); ++k) mean[own(k)] += values[k] - leading[k];
    }
    for (int k = 0; k < channels(); ++k) mean[own(k)] = leading[k] + mean[own(k)] / count;
    for (int i = channels(); i < together * channels(); ++i) mean[own(i)] = mean[own(i - channels())];
  }

  // What element i of a run adds to the first sum.
  float term_of(float centred, const float* grad, int i, float slope) const {
    return kBackward ? gated(grad[i], centred * scale[own(i)] + shift[own(i)], slope) : centred;
  }

  // For a planar tile so small that clearing and adding up the lanes of `sum` would take longer than its pixels.
  void sum_few() {
    const Element *x_origin = origin(p.x), *grad_origin = origin(second);
    const float slope = p.slope;
    if (!kBackward) choose_pivots(x_origin);
    float first = 0, other = 0;
    for_each_run(p.width, [&](int h, int w, int length) {
      const float* x = read(x_origin + p.x.offset(h, w), length, 0);
      const float* grad = kBackward ? read(grad_origin + second.offset(h, w), length, 1) : nullptr;
      float run_first = 0, run_other = 0;
#pragma omp simd reduction(+ : run_first, run_other)
      for (int i = 0; i < length; ++i) {
        const float centred = x[i] - mean[0], term = term_of(centred, grad, i, slope);
        run_first += term, run_other += term * centred;
      }
      first += run_first, other += run_other;
    });
    sums[0] = {kBackward ? 0 : mean[0], float(stop - start), first, other};
  }

  void sum() {
    const Element *x_origin = origin(p.x), *grad_origin = origin(second);
    const float slope = p.slope;
    if (!kBackward) choose_pivots(x_origin);
    alignas(64) float first[kLanes] = {}, other[kLanes] = {};
    alignas(64) double first_total[kLanes] = {}, other_total[kLanes] = {};
    int runs = 0;
    const auto flush = [&] {
      for (int i = 0; i < kLanes; ++i) first_total[i] += first[i], other_total[i] += other[i], first[i] = other[i] = 0;
    };
    for_each_run(kLanes, [&](int h, int w, int length) {
      const float* x = read(x_origin + p.x.offset(h, w), length, 0);
      const float* grad = kBackward ? read(grad_origin + second.offset(h, w), length, 1) : nullptr;
#pragma omp simd
      for (int i = 0; i < length; ++i) {
        const float centred = x[i] - mean[own(i)], term = term_of(centred, grad, i, slope);
        first[i] += term, other[i] += term * centred;
      }
      if (++runs % kRunsPerFlush == 0) flush();
    });
    flush();
    if (!kChannelsLast) add_lanes(first_total), add_lanes(other_total);
    for (int i = together * channels() - 1; i >= channels(); --i) {
      first_total[i - channels()] += first_total[i], other_total[i - channels()] += other_total[i];
    }
    for (int k = 0; k < channels(); ++k) {
      sums[own(k)] = {kBackward ? 0 : mean[own(k)], float(stop - start), float(first_total[k]), float(other_total[k])};
    }
  }

  Coefficients coefficients(int k, Statistics statistics) const {
    const int channel = first_channel + k;
    const float beta = p.beta.data ? static_cast<const float*>(p.beta.data)[p.beta.index(sample, channel)] : 0;
    return coefficients_of(statistics, gamma_of(p, sample, channel), beta);
  }

  void keep(int k, Coefficients c) {
    for (int i = k; i < together * channels(); i += channels()) {
      mean[own(i)] = c.mean, scale[own(i)] = c.scale, shift[own(i)] = c.shift;
      grad_slope[own(i)] = c.grad_slope, grad_shift[own(i)] = c.grad_shift;
    }
  }

  void store(const ChannelView& view, int k, float value) const {
    if (view.data && chunk == 0) static_cast<float*>(view.data)[view.index(sample, first_channel + k)] = value;
  }

  void finish(int k, Statistics& saved) {
    const Sums weighted = kBackward ? sums[k].times(gamma_of(p, sample, first_channel + k)) : sums[k];
    const Sums group = p.per_sample ? job.sample_sums[sample] : weighted;
    const Statistics statistics = kBackward ? saved : statistics_of(group, p);
    Coefficients c = coefficients(k, statistics);
    if (kBackward) {
      complete_for_backward(c, group, statistics);
      store(p.gamma_grad, k, standardised_sum(sums[k], statistics));
      store(p.beta_grad, k, sums[k].first);
    } else if (chunk == 0) {
      saved = statistics;
    }
    keep(k, c);
  }

  template <bool kResidual>
  void apply_forward() const {
    const Element *x_origin = origin(p.x), *residual_origin = origin(second);
    Element* y_origin = origin(p.out);
    const float slope = p.slope;
    for_each_run(p.width, [&](int h, int w, int length) {
      const float* x = read(x_origin + p.x.offset(h, w), length, 0);
      const float* residual = kResidual ? read(residual_origin + second.offset(h, w), length, 1) : nullptr;
      write(y_origin + p.out.offset(h, w), length, [&](int i) {
        const float preactivation = (x[i] - mean[own(i)]) * scale[own(i)] + shift[own(i)];
        return gated(preactivation, preactivation, slope) + (kResidual ? residual[i] : 0);
      });
    });
  }

  void apply_backward() const {
    const Element *x_origin = origin(p.x), *grad_origin = origin(second);
    Element* out_origin = origin(p.out);
    const float slope = p.slope;
    for_each_run(p.width, [&](int h, int w, int length) {
      const float* x = read(x_origin + p.x.offset(h, w), length, 0);
      const float* grad = read(grad_origin + second.offset(h, w), length, 1);
      write(out_origin + p.out.offset(h, w), length, [&](int i) {
        const int k = own(i);
        const float centred = x[i] - mean[k], g = gated(grad[i], centred * scale[k] + shift[k], slope);
        return g * scale[k] + (centred * grad_slope[k] + grad_shift[k]);
      });
    });
  }
};

template <class Element>
FOR_EACH_VECTOR_WIDTH void run_tile(const Job& job, int sample, int group, int chunk, Phase phase) {
  if (job.p.channels_last && job.p.backward) Tile<Element, true, true>(job, sample, group, chunk).run(phase);
  else if (job.p.channels_last) Tile<Element, true, false>(job, sample, group, chunk).run(phase);
  else if (job.p.backward) Tile<Element, false, true>(job, sample, group, chunk).run(phase);
  else Tile<Element, false, false>(job, sample, group, chunk).run(phase);
}

void run_tiles(const Job& job, Phase phase) {
#pragma omp for schedule(static) collapse(3)
  for (int sample = 0; sample < job.p.samples; ++sample) {
    for (int group = 0; group < job.groups; ++group) {
      for (int chunk = 0; chunk < job.chunks; ++chunk) {
        if (job.p.dtype == Dtype::kFloat32) run_tile<float>(job, sample, group, chunk, phase);
        else run_tile<uint16_t>(job, sample, group, chunk, phase);
      }
    }
  }
}

// In two levels, which keeps the float32 sums short.
template <bool kBackward>
Sums sum_over_sample(const Job& job, int sample) {
  return add_up<kBackward>(job.p.channels, [&](int channel) {
    const Sums* parts = job.parts + (int64_t(sample) * job.p.channels + channel) * job.chunks;
    const Sums total = add_up<kBackward>(job.chunks, [&](int i) { return parts[i]; });
    return kBackward ? total.times(gamma_of(job.p, sample, channel)) : total;
  });
}

void run(Call&, const NormParams& p) {
  for (const Dtype dtype : {p.gamma.dtype, p.beta.dtype, p.gamma_grad.dtype, p.beta_grad.dtype}) {
    require(dtype == Dtype::kFloat32, "the CPU norm takes a float32 scale and shift");
  }
  require(p.dtype <= Dtype::kFloat16, "the CPU norm takes float32, bfloat16 or float16");
  const int pixels = p.height * p.width, tile_channels = p.channels_last ? kLanes : 1;
  const int64_t entries = int64_t(p.samples) * p.channels;
  const int threads = int(std::clamp<int64_t>(entries * pixels / kElementsPerThread, 1, omp_get_max_threads()));
  const int groups = ceil_div(p.channels, tile_channels);
  const int64_t strips = int64_t(p.samples) * groups;
  const bool balanced = strips % threads == 0 || strips >= 4 * threads;
  const int chunk_pixels = balanced ? pixels : ceil_div(pixels, threads), chunks = ceil_div(pixels, chunk_pixels);
  const bool fused = chunks == 1 && !p.per_sample;

  std::vector<Sums> parts(fused ? 0 : entries * chunks), sample_sums(p.per_sample ? p.samples : 0);
  const Job job{p, groups, chunks, chunk_pixels, Divisor(p.width), parts.data(), sample_sums.data()};
  // Always the whole team or none of it: OpenMP ends and restarts threads when a team's size changes.
#pragma omp parallel if (threads > 1)
  {
    run_tiles(job, fused ? Phase::kFused : Phase::kSum);
    if (p.per_sample) {
#pragma omp for schedule(static)
      for (int n = 0; n < p.samples; ++n) {
        sample_sums[n] = p.backward ? sum_over_sample<true>(job, n) : sum_over_sample<false>(job, n);
      }
    }
    if (!fused) run_tiles(job, Phase::kApply);
  }
}

std::string describe(int) {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512f") ? "OpenMP, AVX-512"
         : __builtin_cpu_supports("avx2")  ? "OpenMP, AVX2"
                                           : "OpenMP, SSE2";
#else
  return "OpenMP";
#endif
}

const Export norm_export("cpu_norm", norm<run>);
const Description build("cpu_build", describe);

}  // namespace
}  // namespace hitfast
