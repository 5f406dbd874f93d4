// Between float32 and the two 16-bit floats on a CPU, a run of values at a time.
#pragma once

#include <cstring>

#include "common.h"

namespace hitfast {

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

void widen(Dtype dtype, const uint16_t* from, float* to, int count);
void narrow(Dtype dtype, const float* from, uint16_t* to, int count);  // to nearest, and ties to even

}  // namespace hitfast
