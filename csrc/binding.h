// How a kernel family reaches Python. Only module.cpp includes pybind11, which keeps the other files quick to compile.
//
//   void scale(Call& call, const Tensor& x, const Tensor& out, double factor) { ... }
//   const Export scale_export("cuda_scale", scale);       // in Python: launch("scale", x, out, 2.0)
//
// Parameters are tensors (or None), integers, bools and floats. The result is void, or Values for Python to read.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "common.h"

namespace hitfast {

// Raises ValueError in Python.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// A torch tensor as a kernel sees it. All the tensors of one call are already known to share a device.
struct Tensor {
  static constexpr int kMaxDims = 8;
  void* data = nullptr;
  Dtype dtype = Dtype::kOther;
  int ndim = -1;  // stays -1 for None
  int64_t size[kMaxDims] = {}, stride[kMaxDims] = {};

  explicit operator bool() const { return ndim >= 0; }

  bool aligned(size_t bytes) const { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }

  // [N, C, H, W] as [N, H, W, C].
  Tensor channels_last() const {
    require(ndim == 4, "an image must have four axes");
    return {data, dtype, 4, {size[0], size[2], size[3], size[1]}, {stride[0], stride[2], stride[3], stride[1]}};
  }

  // The data, once it is known to have this dtype, shape and alignment. Null for None.
  template <class T = void>
  T* strided(Dtype expected, std::initializer_list<int64_t> shape, size_t alignment = 1) const {
    if (!*this) return nullptr;
    require(dtype == expected, "a kernel's operand has the wrong dtype");
    require(ndim == int(shape.size()), "a kernel's operand has the wrong number of axes");
    for (int axis = 0; axis < ndim; ++axis) {
      require(size[axis] == shape.begin()[axis], "a kernel's operand has the wrong shape");
    }
    require(aligned(alignment), "a kernel's operand is not aligned");
    return static_cast<T*>(data);
  }

  // The same, and contiguous.
  template <class T = void>
  T* dense(Dtype expected, std::initializer_list<int64_t> shape, size_t alignment = 1) const {
    int64_t below = 1;
    for (int axis = ndim - 1; axis >= 0; below *= size[axis--]) {
      require(size[axis] <= 1 || below == 0 || stride[axis] == below, "a kernel's operand is not contiguous");
    }
    return strided<T>(expected, shape, alignment);
  }
};

using Argument = std::variant<Tensor, int64_t, double>;
using Values = std::map<std::string, int64_t>;

struct Call {
  Stream stream;

  // Uninitialised memory from torch's allocator on the tensors' device, good for the launches of this call.
  virtual void* workspace(size_t bytes) = 0;
};

struct Export {
  using Function = std::function<Values(Call&, const std::vector<Argument>&)>;

  static std::map<std::string, Function>& all() {
    static std::map<std::string, Function> functions;
    return functions;
  }

  template <class Result, class... Parameters>
  Export(const std::string& name, Result (*function)(Call&, Parameters...)) {
    all()[name] = [function](Call& call, const std::vector<Argument>& arguments) {
      require(arguments.size() == sizeof...(Parameters), "a kernel got the wrong number of arguments");
      return invoke(function, call, arguments, std::index_sequence_for<Parameters...>());
    };
  }

 private:
  template <class Parameter>
  static Parameter unpack(const Argument& argument) {
    if constexpr (std::is_arithmetic_v<Parameter>) {
      if (const auto* integer = std::get_if<int64_t>(&argument)) return Parameter(*integer);
      require(std::is_floating_point_v<Parameter> && argument.index() == 2, "a kernel's argument has the wrong type");
      return Parameter(std::get<double>(argument));
    } else {
      require(std::holds_alternative<Tensor>(argument), "a kernel got a number in place of a tensor");
      return std::get<Tensor>(argument);
    }
  }

  template <class Result, class... Parameters, size_t... Index>
  static Values invoke(Result (*function)(Call&, Parameters...), Call& call, const std::vector<Argument>& arguments,
                       std::index_sequence<Index...>) {
    if constexpr (std::is_void_v<Result>) return function(call, unpack<Parameters>(arguments[Index])...), Values();
    else return function(call, unpack<Parameters>(arguments[Index])...);
  }
};

// Facts about the build and the machine, as functions of a device index. In Python: extension.describe(name, device).
struct Description {
  using Function = std::string (*)(int device);

  static std::map<std::string, Function>& all() {
    static std::map<std::string, Function> functions;
    return functions;
  }

  Description(const char* name, Function function) { all()[name] = function; }
};

}  // namespace hitfast
