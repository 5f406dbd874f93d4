// Cuts an image into tiles and writes each as a row of "points", on which a convolution is a matrix product.
// The transpose turns points back into an image. hitfast/ops/tiled_conv.py puts the two around the product.
//
// A plain tile is its pixels in a row. A Winograd tile is 4x4 planes of sums of its pixels, for F(2x2, 3x3) or
// F(3x3, 2x2) at the points 0, 1, -1 and infinity: the only such forms whose rounding error matches the direct sum's.
#include <algorithm>

#include "binding.h"
#include "vector_width.h"

namespace hitfast {
namespace {

enum Factor { kInput, kOutput, kWeight };

constexpr int kPoints = 4;    // along each axis of a Winograd tile
constexpr int kSegment = 16;  // tiles of one row that a thread takes at a time
constexpr int kLanes = 8;
// A typedef, since clang drops the alignment from an alias.
typedef float Vector __attribute__((vector_size(kLanes * sizeof(float)), aligned(sizeof(float)), may_alias));

struct Job {
  float *image, *points;  // dense [N, height, width, channels], and [planes, tiles, phases² or side² x channels]
  int64_t channels, height, width, plane, tile_length;
  bool winograd, to_image;
  Factor factor;
  int side;    // pixels along a tile's axis, in each phase
  int phases;  // a strided convolution is this many squared interleaved ones
  int64_t step, offset, down, across, first_row;

  float* pixel(int64_t sample, int64_t y, int64_t x) const {
    return image + ((sample * height + y) * width + x) * channels;
  }
};

// What one pixel of a tile's side gives to one point.
template <Factor kFactor, int kSide>
constexpr float share(int point, int pixel) {
  constexpr float kDifferences[kPoints][kPoints] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}};
  if (kFactor == kInput) return kDifferences[point][pixel];
  if (point == 0 || point == kPoints - 1) return pixel == (point ? kSide - 1 : 0);
  return (point == 2 && pixel % 2 ? -1 : 1) * (kFactor == kWeight ? 0.5f : 1);
}

// out = M in Mᵀ. Unrolled, so that the zeros and ones of M cost nothing.
template <int kFrom, int kTo, class Matrix>
void transform(const Vector (&in)[kFrom][kFrom], Vector (&out)[kTo][kTo], Matrix matrix) {
#pragma GCC unroll 4
  for (int i = 0; i < kTo; ++i) {
    Vector line[kFrom];
#pragma GCC unroll 16
    for (int at = 0; at < kFrom * kFrom; ++at) {
      const int j = at / kFrom, k = at % kFrom;
      if (k == 0) line[j] = -Vector{};  // adding to minus zero is no operation
      if (matrix(i, k) != 0) line[j] += matrix(i, k) * in[k][j];
    }
#pragma GCC unroll 16
    for (int at = 0; at < kTo * kFrom; ++at) {
      const int j = at / kFrom, k = at % kFrom;
      if (k == 0) out[i][j] = -Vector{};
      if (matrix(j, k) != 0) out[i][j] += matrix(j, k) * line[k];
    }
  }
}

// Pixels beyond the image are read from, or written to, `outside`.
template <Factor kFactor, int kSide>
void winograd_tile(const Job& job, int64_t sample, int64_t top, int64_t left, float* points, float* outside) {
  const int64_t vectors = job.channels / kLanes, plane = job.plane / kLanes;
  for (int phase = 0; phase < job.phases * job.phases; ++phase) {
    Vector* pixels[kSide * kSide];
    for (int at = 0; at < kSide * kSide; ++at) {
      const int64_t y = top + phase / job.phases + at / kSide * job.phases;
      const int64_t x = left + phase % job.phases + at % kSide * job.phases;
      const bool inside = y >= 0 && y < job.height && x >= 0 && x < job.width;
      pixels[at] = reinterpret_cast<Vector*>(inside ? job.pixel(sample, y, x) : outside);
    }
    Vector* planes = reinterpret_cast<Vector*>(points) + phase * vectors;
    Vector tile[kSide][kSide], sums[kPoints][kPoints];
    for (int64_t v = 0; v < vectors && !job.to_image; ++v) {
#pragma GCC unroll 16
      for (int at = 0; at < kSide * kSide; ++at) tile[at / kSide][at % kSide] = pixels[at][v];
      transform(tile, sums, [](int point, int pixel) { return share<kFactor, kSide>(point, pixel); });
#pragma GCC unroll 16
      for (int at = 0; at < kPoints * kPoints; ++at) planes[at * plane + v] = sums[at / kPoints][at % kPoints];
    }
    for (int64_t v = 0; v < vectors && job.to_image; ++v) {
#pragma GCC unroll 16
      for (int at = 0; at < kPoints * kPoints; ++at) sums[at / kPoints][at % kPoints] = planes[at * plane + v];
      transform(sums, tile, [](int pixel, int point) { return share<kFactor, kSide>(point, pixel); });
#pragma GCC unroll 16
      for (int at = 0; at < kSide * kSide; ++at) {
        if (kFactor == kInput) pixels[at][v] += tile[at / kSide][at % kSide];
        else pixels[at][v] = tile[at / kSide][at % kSide];
      }
    }
  }
}

void plain_tile(const Job& job, int64_t sample, int64_t top, int64_t left, float* points) {
  const int64_t first = std::max<int64_t>(left, 0), end = std::min(left + job.side, job.width);
  const int64_t length = (end - first) * job.channels, run = job.side * job.channels;
  if (!job.to_image && (length < run || top < 0 || top + job.side > job.height)) std::fill_n(points, job.tile_length, 0);
  for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + job.side, job.height) && length > 0; ++y) {
    float *pixels = job.pixel(sample, y, first), *row = points + (y - top) * run + (first - left) * job.channels;
    if (!job.to_image) std::copy_n(pixels, length, row);
    else if (job.factor != kInput) std::copy_n(row, length, pixels);
    else std::transform(row, row + length, pixels, pixels, std::plus<float>());
  }
}

FOR_EACH_VECTOR_WIDTH void run_segment(const Job& job, int64_t row, int64_t segment, float* outside) {
  const int64_t sample = (job.first_row + row) / job.down;
  const int64_t top = (job.first_row + row) % job.down * job.step - job.offset;
  for (int64_t column = segment * kSegment; column < std::min(job.across, (segment + 1) * kSegment); ++column) {
    const int64_t left = column * job.step - job.offset;
    float* points = job.points + (row * job.across + column) * job.tile_length;
    if (!job.winograd) plain_tile(job, sample, top, left, points);
    else if (job.factor == kInput) winograd_tile<kInput, 4>(job, sample, top, left, points, outside);
    else if (job.factor == kOutput && job.side == 2) winograd_tile<kOutput, 2>(job, sample, top, left, points, outside);
    else if (job.factor == kOutput) winograd_tile<kOutput, 3>(job, sample, top, left, points, outside);
    else if (job.side == 2) winograd_tile<kWeight, 2>(job, sample, top, left, points, outside);
    else winograd_tile<kWeight, 3>(job, sample, top, left, points, outside);
  }
}

// `points` holds whole rows of tiles from `first_row` on, counted through all samples; each sample has down x across.
// With `to_image`, an input is added to, since its tiles overlap, and the other factors are overwritten.
void conv_tiles(Call&, const Tensor& image, const Tensor& points, bool to_image, int64_t first_row, int factor,
                int side, int phases, int64_t step, int64_t offset, int64_t down, int64_t across) {
  const Tensor pixels = image.channels_last();
  const auto& size = pixels.size;
  const bool winograd = points.size[0] != 1;
  require(std::min<int64_t>({side, phases, step, down, across}) > 0 && first_row >= 0, "a tiling is empty");
  require(factor >= kInput && factor <= kWeight && side * phases <= kSegment * step, "no kernel has such tiles");
  require(winograd ? size[3] % kLanes == 0 && (factor == kInput ? side == 4 : side == 2 || side == 3) : phases == 1,
          "no kernel has such tiles");
  const int64_t rows = points.size[1] / across, length = size[3] * (winograd ? phases * phases : side * side);
  require(first_row + rows <= size[0] * down, "there are more tiles than the image holds");
  const Job job{pixels.dense<float>(Dtype::kFloat32, {size[0], size[1], size[2], size[3]}),
                points.dense<float>(Dtype::kFloat32, {winograd ? kPoints * kPoints : 1, rows * across, length}),
                size[3], size[1], size[2], rows * across * length, length,
                winograd, to_image, Factor(factor), side, phases, step, offset, down, across, first_row};

  // Segments that overlap take turns, so the sums have one order for any number of threads.
  const bool overlap = to_image && factor == kInput;
  const int64_t segments = ceil_div<int64_t>(across, kSegment);
  const int64_t row_turns = overlap ? ceil_div<int64_t>(side * phases, step) : 1;
  const int64_t segment_turns = overlap ? std::min<int64_t>(2, segments) : 1;
#pragma omp parallel
  {
    std::vector<float> outside(job.channels);
    for (int64_t turn = 0; turn < row_turns * segment_turns; ++turn) {
#pragma omp for schedule(static) collapse(2)
      for (int64_t row = turn / segment_turns; row < rows; row += row_turns) {
        for (int64_t segment = turn % segment_turns; segment < segments; segment += segment_turns) {
          run_segment(job, row, segment, outside.data());
        }
      }
    }
  }
}

const Export tiles_export("cpu_conv_tiles", conv_tiles);

}  // namespace
}  // namespace hitfast
