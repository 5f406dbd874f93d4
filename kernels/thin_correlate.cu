// The weight's gradient. An mma sums over 16 pixels of a row, into 16 wide channels by the 8 taps of a row of the
// kernel. A warp keeps one thin channel by 32 wide ones in registers, across all of its block's tiles.
#include "partial_sums.cuh"
#include "thin_tile.cuh"

namespace hitfast::thin {
namespace {

constexpr int kRows = 8, kBlocksPerMultiprocessor = 3;

template <int kSide, int kStride>
struct Shared {
  using Pixels = Footprint<kSide, kStride, kRows>;
  WideTile<kRows> wide;
  // Each thin pixel beside the one that the next wide pixel meets under the same tap: an operand of the mma.
  struct alignas(4) Pair {
    Bits own, next;
  } pairs[kMostThin][Pixels::kHeight][Pixels::kWidth];
};

// One block's partial gradient is [thin channel, ky, kMostWide, kTapsAcross].
HOST_DEVICE int partial_size(const Params& p) { return p.thin_size.channels * p.side * kMostWide * kTapsAcross; }

// Two warps for each thin channel. The registers let kBlocksPerMultiprocessor blocks of three channels run at once.
template <class T, int kSide, int kStride>
__global__ void __launch_bounds__(6 * kWarpSize * kBlocksPerMultiprocessor)
    correlate_kernel(const __grid_constant__ Params p, const __grid_constant__ Tiles<kRows> tiles, float* partials) {
  auto& shared = *shared_memory<Shared<kSide, kStride>>();
  const int lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4;
  const int channel = threadIdx.x / kWarpSize / 2, half = threadIdx.x / kWarpSize % 2;

  float sums[kSide][2][4] = {};
  tiles.for_each([&](int sample, int top, int left) {
    __syncthreads();
    shared.wide.start_loading(p, sample, top, left);
    Shared<kSide, kStride>::Pixels::template load<4>(p, sample, top, left, [&](int row, int column, const Bits* v) {
#pragma unroll
      for (int j = 0; j < kMostThin; ++j) {
        shared.pairs[j][row][column].own = v[j];
        if (column >= kStride) shared.pairs[j][row][column - kStride].next = v[j];
      }
    });
    wait_for_copies();
    __syncthreads();
#pragma unroll 1
    for (int strip = 0; strip < kColumns && left + strip < p.wide_size.width; strip += kStrip) {
      unsigned b[(kRows - 1) * kStride + kSide][2];  // a thin row serves several wide ones
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
#pragma unroll
        for (int i = row ? 2 * (kSide - kStride) : 0; i < 2 * kSide; ++i) {
          const int y = row * kStride + i / 2, x = (strip + 2 * t + i % 2 * 8) * kStride + g;
          b[y][i % 2] = *reinterpret_cast<const unsigned*>(&shared.pairs[channel][y][x]);
        }
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          const int pixel = strip + lane % 8 + lane / 16 * 8, chunk = half * 4 + part * 2 + lane / 8 % 2;
          const uint4 a = load_matrices<true>(shared.wide.at(row, pixel, chunk));
#pragma unroll
          for (int ky = 0; ky < kSide; ++ky) mma<T>(sums[ky][part], a, b[row * kStride + ky][0], b[row * kStride + ky][1]);
        }
      }
    }
  });

  float2* partial = reinterpret_cast<float2*>(partials + int64_t(blockIdx.x) * partial_size(p));
#pragma unroll
  for (int i = 0; i < 4 * kSide; ++i) {
    const float* pair = &sums[i / 4][i / 2 % 2][i % 2 * 2];
    const int wide = half * 32 + i % 4 * 8 + g;
    partial[((channel * kSide + i / 4) * kMostWide + wide) * (kTapsAcross / 2) + t] = make_float2(pair[0], pair[1]);
  }
}

struct StoreWeight {
  Params p;

  __device__ void operator()(int index, float value) const {
    const int x = index % kTapsAcross, wide = index / kTapsAcross % kMostWide, line = index / kTapsAcross / kMostWide;
    if (x >= p.side || wide >= p.wide_size.channels) return;
    store_float(p.weight.data, p.dtype, p.weight.index(wide, line / p.side, line % p.side, x), value);
  }
};

}  // namespace

size_t correlate_workspace(const Params& p, int device) {
  return sizeof(float) * Tiles<kRows>(p).blocks(device, kBlocksPerMultiprocessor) * partial_size(p);
}

void correlate(const Params& p, float* workspace, Stream stream) {
  const Tiles<kRows> tiles(p);
  const int blocks = tiles.blocks(stream.device, kBlocksPerMultiprocessor);
  with_variant(p, [&](auto zero, auto side, auto stride) {
    constexpr int kSide = decltype(side)::value, kStride = decltype(stride)::value;
    const LaunchShape shape{unsigned(blocks), 2u * p.thin_size.channels * kWarpSize, sizeof(Shared<kSide, kStride>)};
    launch(correlate_kernel<decltype(zero), kSide, kStride>, shape, stream, p, tiles, workspace);
  });
  sum_partials(workspace, blocks, partial_size(p), StoreWeight{p}, stream);
}

}  // namespace hitfast::thin
