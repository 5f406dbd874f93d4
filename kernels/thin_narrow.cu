// Wide to thin. An mma multiplies 16 pixels by 16 wide channels into the 8 taps of a row of the kernel.
//
// A warp serves one thin channel and walks down one strip, reading each pixel once: it keeps a running sum for each
// thin row that is under way. The finished rows go through shared memory, where the taps across are shifted and added.
#include "thin_tile.cuh"

namespace hitfast::thin {
namespace {

constexpr int kRows = 4;  // of the wide map, loaded at a time

// Fragments are numbered (thin channel, ky, 32 wide channels).
struct Layout {
  __device__ static Tap tap(const Params& p, int fragment, int lane, int i) {
    return {fragment % 2 * 32 + i / 2 * 8 + lane % 4 * 2 + i % 2, fragment / 2 / p.side, fragment / 2 % p.side, lane / 4};
  }
};

// A cell is the stride x stride thin pixels that one wide pixel is the last to reach. Those of `halo` more reach them.
struct Cells {
  int halo, first;  // `first` holds thin pixel 0, along either axis
  int band;         // rows of cells for one block
  Divisor across, down;
};

template <int kStride>
struct Shared {
  static constexpr int kTapPitch = kColumns + 4, kChannelPitch = kTapsAcross * kTapPitch + 11;  // for the banks
  WideTile<kRows> tiles[2];
  float finished[kRows * kStride][kMostThin][kChannelPitch];
};

template <class T, int kSide, int kStride>
__device__ __forceinline__ void write_rows(const Params& p, const Shared<kStride>& shared, int sample, int top, int left,
                                           int first_row, int end_row) {
  constexpr int kHalo = (kSide - 1) / kStride, kAcross = (kColumns - kHalo) * kStride;
  const int channels = p.thin_size.channels;
  for (int i = threadIdx.x; i < 2 * kAcross * channels; i += blockDim.x) {
    const int channel = i % channels, column = kHalo * kStride + i / channels % kAcross;
    const int x = left * kStride + column - p.offset, phase = column % kStride;
    for (int row = first_row * kStride + i / channels / kAcross; row < end_row * kStride; row += 2) {
      const float* taps = shared.finished[row][channel] + phase * shared.kTapPitch + column / kStride;
      float sum = 0;
#pragma unroll
      for (int back = 0; back <= kHalo; ++back) sum += taps[back * (kStride * shared.kTapPitch - 1)];
      const int y = top * kStride + row - p.offset;
      if (!p.thin_size.holds(y, x)) continue;
      static_cast<T*>(p.thin.data)[p.thin.index(sample, channel, y, x)] = from_float<T>(sum);
    }
  }
}

// Two warps for each thin channel.
template <class T, int kSide, int kStride>
__global__ void __launch_bounds__(2 * kMostThin * kWarpSize, 2)
    narrow_kernel(const __grid_constant__ Params p, const __grid_constant__ Cells cells, const uint4* packed) {
  auto& shared = *shared_memory<Shared<kStride>>();
  const int lane = threadIdx.x % kWarpSize, channel = threadIdx.x / kWarpSize / 2;
  const int strip = threadIdx.x / kWarpSize % 2 * kStrip;
  const int band = cells.across.quotient(blockIdx.x), sample = cells.down.quotient(band);
  const int left = cells.first + (blockIdx.x - band * cells.across.value) * (kColumns - cells.halo) - cells.halo;
  const int begin = cells.first + (band - sample * cells.down.value) * cells.band, end = begin + cells.band;

  shared.tiles[0].start_loading(p, sample, begin - cells.halo, left);
  uint4 weights[kSide][2];
#pragma unroll
  for (int i = 0; i < 2 * kSide; ++i) weights[i / 2][i % 2] = packed[(channel * 2 * kSide + i) * kWarpSize + lane];

  float sums[kSide][4] = {};  // by ky
  for (int top = begin - cells.halo, buffer = 0; top < end; top += kRows, buffer ^= 1) {
    wait_for_copies();
    __syncthreads();
    if (top + kRows < end) shared.tiles[buffer ^ 1].start_loading(p, sample, top + kRows, left);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (left + strip < p.wide_size.width) {
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          const uint4 a = load_matrices(shared.tiles[buffer].at(row, strip + lane % kStrip, 2 * step + lane / kStrip));
#pragma unroll
          for (int ky = 0; ky < kSide; ++ky) {
            const uint4& b = weights[ky][step / 2];
            mma<T>(sums[ky], a, step % 2 ? b.z : b.x, step % 2 ? b.w : b.y);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kSide; ++i) {
        const int ky = i / 4, at = (lane % 4 * 2 + i % 2) * shared.kTapPitch + strip + lane / 4 + i / 2 % 2 * 8;
        if (ky < kStride) shared.finished[row * kStride + ky][channel][at] = sums[ky][i % 4];
        sums[ky][i % 4] = ky + kStride < kSide ? sums[(ky + kStride) % kSide][i % 4] : 0;
      }
    }
    __syncthreads();
    write_rows<T, kSide>(p, shared, sample, top, left, max(begin - top, 0), min(end - top, kRows));
  }
}

// Short bands repeat more rows of the halo, and tall ones leave more of the last wave of blocks idle.
Cells plan_cells(const Params& p, int device) {
  Cells cells{(p.side - 1) / p.stride, p.offset / p.stride};
  const auto count = [&](int size) { return (size - 1 + p.offset) / p.stride - cells.first + 1; };
  const int rows = count(p.thin_size.height), resident = 2 * device_info(device).multiprocessors;
  cells.across = Divisor(ceil_div(count(p.thin_size.width), kColumns - cells.halo));
  int64_t least = INT64_MAX;
  for (int stages = 2; stages <= 20; ++stages) {
    const int band = stages * kRows - cells.halo, bands = ceil_div(rows, band);
    const int64_t cost = ceil_div<int64_t>(int64_t(p.samples) * bands * cells.across.value, resident) * (stages + 1);
    if (cost < least) least = cost, cells.band = band, cells.down = Divisor(bands);
  }
  return cells;
}

}  // namespace

void narrow(const Params& p, void* workspace, Stream stream) {
  const uint4* packed = pack<Layout>(p, p.thin_size.channels * p.side * 2, workspace, stream);
  const Cells cells = plan_cells(p, stream.device);
  with_variant(p, [&](auto zero, auto side, auto stride) {
    constexpr int kSide = decltype(side)::value, kStride = decltype(stride)::value;
    const LaunchShape shape{p.samples * cells.down.value * cells.across.value, 2u * p.thin_size.channels * kWarpSize,
                            sizeof(Shared<kStride>)};
    launch(narrow_kernel<decltype(zero), kSide, kStride>, shape, stream, p, cells, packed);
  });
}

}  // namespace hitfast::thin
