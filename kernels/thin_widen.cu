// Thin to wide. An mma multiplies 16 pixels by four taps of a row, of four channels each, into 8 wide channels.
// A warp keeps the weights of 32 wide channels in registers, and does two rows of one strip at a time.
#include "thin_tile.cuh"

namespace hitfast::thin {
namespace {

constexpr int kThreads = 4 * kWarpSize, kBlocksPerMultiprocessor = 3;
constexpr int kRows = 8;

// Fragments are numbered (half of the channels, ky, four taps across, pair of mmas). The channels are dealt out so
// that a lane's results are eight neighbours: one 16-byte store.
struct Layout {
  __device__ static Tap tap(const Params& p, int fragment, int lane, int i) {
    const int fours = ceil_div(p.side, 4), step = fragment / 2, g = lane / 4, product = fragment % 2 * 2 + i / 4;
    const int wide = step / (fours * p.side) * 32 + g / 2 * 8 + product * 2 + g % 2;
    return {wide, i % 4, step / fours % p.side, step % fours * 4 + lane % 4};
  }
};

template <class T>
__device__ __forceinline__ void store_strip(const float (&sums)[4][4], const Params& p, int sample, int y, int x,
                                            int channel) {
  const Extent& size = p.wide_size;
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = sums[i / 2][2 * part + i % 2];
    T* to = static_cast<T*>(p.wide) + ((int64_t(sample) * size.height + y) * size.width + x + 8 * part) * size.channels;
    if (size.holds(y, x + 8 * part) && channel < size.channels) {
      *reinterpret_cast<Packed<T, 8>*>(to + channel) = Packed<T, 8>::of(values);
    }
  }
}

template <class T, int kSide, int kStride>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    widen_kernel(const __grid_constant__ Params p, const __grid_constant__ Tiles<kRows> tiles, const uint4* packed) {
  using Pixels = Footprint<kSide, kStride, kRows>;
  constexpr int kFours = ceil_div(kSide, 4), kFragments = kSide * kFours * 2;
  auto* pixels = shared_memory<uint2[Pixels::kWidth]>();
  const int lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4;
  const int half = threadIdx.x / kWarpSize % 2, strip = threadIdx.x / kWarpSize / 2 * kStrip;

  uint4 weights[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) weights[i] = packed[(half * kFragments + i) * kWarpSize + lane];

  tiles.for_each([&](int sample, int top, int left) {
    __syncthreads();
    Pixels::template load<kStride == 1 ? 3 : 4>(p, sample, top, left, [&](int row, int column, const Bits* v) {
      pixels[row][column] = {v[0] | unsigned(v[1]) << 16, v[2] | unsigned(v[3]) << 16};
    });
    __syncthreads();
    if (left + strip >= p.wide_size.width || half * 32 >= p.wide_size.channels) return;
#pragma unroll 1
    for (int row = 0; row < kRows && top + row < p.wide_size.height; row += 2) {
      float sums[2][4][4] = {};
#pragma unroll
      for (int step = 0; step < (kSide + kStride) * kFours; ++step) {
        const int down = step / kFours, four = step % kFours;
        const uint2* from = &pixels[row * kStride + down][(strip + g) * kStride + four * 4 + t];
        const uint2 near = from[0], far = from[8 * kStride];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int ky = down - i / 2 * kStride, pair = i % 2;
          if (ky < 0 || ky >= kSide) continue;
          const uint4 a{near.x, far.x, near.y, far.y}, b = weights[(ky * kFours + four) * 2 + pair];
          mma<T>(sums[i / 2][2 * pair], a, b.x, b.y);
          mma<T>(sums[i / 2][2 * pair + 1], a, b.z, b.w);
        }
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) store_strip<T>(sums[i], p, sample, top + row + i, left + strip + g, half * 32 + t * 8);
    }
  });
}

}  // namespace

void widen(const Params& p, void* workspace, Stream stream) {
  const uint4* packed = pack<Layout>(p, 2 * p.side * ceil_div(p.side, 4) * 2, workspace, stream);
  const Tiles<kRows> tiles(p);
  with_variant(p, [&](auto zero, auto side, auto stride) {
    constexpr int kSide = decltype(side)::value, kStride = decltype(stride)::value;
    using Pixels = Footprint<kSide, kStride, kRows>;
    const LaunchShape shape{unsigned(tiles.blocks(stream.device, kBlocksPerMultiprocessor)), kThreads,
                            sizeof(uint2) * Pixels::kHeight * Pixels::kWidth};
    launch(widen_kernel<decltype(zero), kSide, kStride>, shape, stream, p, tiles, packed);
  });
}

}  // namespace hitfast::thin
