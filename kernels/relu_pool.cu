// A thread has one vector of channels at one pixel of y. Backward it writes the 2x2 pixels of x that start at that
// window's centre, from the four windows that reach them.
#include "relu_pool.h"

#include "device.cuh"
#include "launch.cuh"

namespace hitfast::relu_pool {
namespace {

constexpr int kThreads = 256, kNoWinner = 9;

template <class T>
struct Place {
  static constexpr int kVector = 16 / sizeof(T);
  using Vector = Packed<T, kVector>;
  struct alignas(kVector) Winners {
    uint8_t of[kVector];
  };

  const Params& p;
  int vectors, height, width;  // of y
  int vector, x, y, sample;

  __device__ explicit Place(const Params& p)
      : p(p), vectors(p.channels / kVector), height((p.height + 1) / 2), width((p.width + 1) / 2) {
    const unsigned index = blockIdx.x * kThreads + threadIdx.x, pixel = index / vectors, line = pixel / width;
    vector = index % vectors, x = pixel % width, y = line % height, sample = line / height;
  }

  __device__ int small_index(int row, int column) const { return ((sample * height + row) * width + column) * vectors + vector; }
  __device__ Vector& small(int row, int column) const { return static_cast<Vector*>(p.small)[small_index(row, column)]; }
  __device__ Winners& winners(int row, int column) const {
    return reinterpret_cast<Winners*>(p.winners)[small_index(row, column)];
  }
  __device__ Vector& large(int row, int column) const {
    return static_cast<Vector*>(p.large)[((sample * p.height + row) * p.width + column) * vectors + vector];
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ Params p, const void* bias) {
  using Vector = typename Place<T>::Vector;
  const Place<T> at(p);
  if (at.sample >= p.samples) return;
  Vector window[9];
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    const int y = 2 * at.y + i / 3 - 1, x = 2 * at.x + i % 3 - 1;
    window[i] = at.large(min(max(y, 0), p.height - 1), min(max(x, 0), p.width - 1));
  }
  const Vector shift = static_cast<const Vector*>(bias)[at.vector];
  float best[Place<T>::kVector];
  typename Place<T>::Winners winners;
#pragma unroll
  for (int j = 0; j < Place<T>::kVector; ++j) {
    int winner = kNoWinner;
    best[j] = -shift[j];
#pragma unroll
    for (int i = 0; i < 9; ++i) {
      // A clamped pixel repeats a real one. After it, it never wins; before it, it must not.
      const bool real = (i / 3 > 0 || at.y > 0) && (i % 3 > 0 || at.x > 0);
      if (real && (window[i][j] > best[j] || window[i][j] != window[i][j])) best[j] = window[i][j], winner = i;
    }
    best[j] += shift[j], winners.of[j] = winner;
  }
  at.small(at.y, at.x) = Vector::of(best);
  at.winners(at.y, at.x) = winners;
}

template <class T>
__global__ void __launch_bounds__(kThreads) backward_kernel(const __grid_constant__ Params p) {
  using Vector = typename Place<T>::Vector;
  const Place<T> at(p);
  if (at.sample >= p.samples) return;
  float sums[4][Place<T>::kVector] = {};
#pragma unroll
  for (int window = 0; window < 4; ++window) {
    const int y = at.y + window / 2, x = at.x + window % 2;
    const Vector grad = at.small(min(y, at.height - 1), min(x, at.width - 1));
    const auto winners = at.winners(min(y, at.height - 1), min(x, at.width - 1));
    const bool exists = y < at.height && x < at.width;
#pragma unroll
    for (int pixel = 0; pixel < 4; ++pixel) {
      const int down = 1 + pixel / 2 - window / 2 * 2, across = 1 + pixel % 2 - window % 2 * 2;
      if (down < 0 || across < 0) continue;
#pragma unroll
      for (int j = 0; j < Place<T>::kVector; ++j) sums[pixel][j] += exists && winners.of[j] == down * 3 + across ? grad[j] : 0;
    }
  }
#pragma unroll
  for (int pixel = 0; pixel < 4; ++pixel) {
    const int y = 2 * at.y + pixel / 2, x = 2 * at.x + pixel % 2;
    if (y < p.height && x < p.width) at.large(y, x) = Vector::of(sums[pixel]);
  }
}

LaunchShape shape_of(const Params& p) {
  const int pixels = p.samples * ((p.height + 1) / 2) * ((p.width + 1) / 2);
  return {unsigned(ceil_div(pixels * (p.channels * element_size(p.dtype) / 16), kThreads)), kThreads};
}

}  // namespace

void forward(const Params& p, const void* bias, Stream stream) {
  with_element_type(p.dtype, [&](auto zero) { launch(forward_kernel<decltype(zero)>, shape_of(p), stream, p, bias); });
}

void backward(const Params& p, Stream stream) {
  with_element_type(p.dtype, [&](auto zero) { launch(backward_kernel<decltype(zero)>, shape_of(p), stream, p); });
}

}  // namespace hitfast::relu_pool
