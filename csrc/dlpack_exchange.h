// The part of DLPack's C exchange API (version 1.2 and later) through which torch describes a tensor with no call into
// Python. The layouts are DLPack's stable ABI.
#pragma once

#include <cstdint>

#include "common.h"

namespace hitfast::dlpack {

constexpr uint32_t kMajorVersion = 1;

struct View {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;

  Dtype dtype() const {
    enum Code { kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4, kBool = 6 };
    constexpr Code kCodes[] = {kFloat, kBfloat, kFloat, kFloat, kBool, kUnsigned, kInt, kInt};  // in Dtype's order
    int known = 0;
    while (known < int(Dtype::kOther) && (kCodes[known] != type_code || 8 * element_size(Dtype(known)) != type_bits)) {
      ++known;
    }
    return Dtype(known);
  }
};

struct Exchange {
  uint32_t major_version, minor_version;
  const Exchange* older;
  void *allocate, *to_managed, *from_managed;
  int (*view)(void* python_tensor, View* out);  // not 0 if it has set a Python error
};

}  // namespace hitfast::dlpack
