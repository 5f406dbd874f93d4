// The padding modes of nn.Conv2d, numbered as in hitfast/ops/arguments.py, and what each does along one axis.
#pragma once

#include "common.h"

namespace hitfast {

enum class Padding { kZeros, kReflect, kReplicate, kCircular };

constexpr int kNowhere = -1;

// From interior index i to the halo index that reflects it, or 0 if none does. Needs size >= 2 * pad + 2.
HOST_DEVICE int mirror_offset(int i, int size, int pad) {
  const int from_end = size - 1 - i;
  return i <= pad ? -2 * i : from_end <= pad ? 2 * from_end : 0;
}

// Positions run from -pad to size + pad - 1. A reflection needs pad < size, and a circle pad <= size.
struct PaddedAxis {
  int size, pad;
  Padding padding;
  int before = kNowhere, after = kNowhere, step = 0;  // the sources of -1 and of size, and how a source moves on

  PaddedAxis() = default;
  PaddedAxis(int size, int pad, Padding padding) : size(size), pad(pad), padding(padding) {
    if (padding == Padding::kReflect) before = 1, after = size - 2, step = -1;
    if (padding == Padding::kReplicate) before = 0, after = size - 1;
    if (padding == Padding::kCircular) before = size - 1, after = 0, step = 1;
  }

  struct Run {
    int first, count;
  };

  // The position inside that `at` is a copy of, or kNowhere for a zero.
  HOST_DEVICE int source(int at) const {
    const int found = at < 0 ? before + step * (at + 1) : at;
    return at >= size ? after + step * (at - size) : found;
  }

  // The inverse: the positions that hold `at` before the image (side -1), in it (0) and after it (1).
  HOST_DEVICE Run copies(int at, int side) const {
    if (side == 0) return {at, 1};
    const int from_edge = side < 0 ? at : size - 1 - at;
    if (padding == Padding::kReflect) return {at + 2 * side * from_edge, from_edge >= 1 && from_edge <= pad};
    if (padding == Padding::kReplicate) return {side < 0 ? -pad : size, from_edge == 0 ? pad : 0};
    return {at + side * size, padding == Padding::kCircular && size - from_edge <= pad};
  }

  // False for most positions that the padding has no copy of, and cheap.
  HOST_DEVICE bool near_edge(int at) const { return at <= pad || size - 1 - at <= pad; }
};

}  // namespace hitfast
