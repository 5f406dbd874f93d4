// The Python module. It reads tensors through their Python methods, so one binary loads beside any torch.
#include <pybind11/pybind11.h>

#include <optional>

#include "binding.h"

#ifndef HITFAST_MODULE
#define HITFAST_MODULE _C
#endif

namespace py = pybind11;

namespace hitfast {
namespace {

// Looked up once, and never released: they must outlive every call, up to the interpreter's exit.
struct Torch {
  py::handle tensor, data_ptr, dtype, shape, stride, get_device;
  py::handle dtypes[int(Dtype::kOther)];

  Torch() {
    const auto name = [](const char* text) { return py::handle(PyUnicode_InternFromString(text)); };
    data_ptr = name("data_ptr"), dtype = name("dtype"), shape = name("shape");
    stride = name("stride"), get_device = name("get_device");
    const py::module_ torch = py::module_::import("torch");
    tensor = py::object(torch.attr("Tensor")).release();
    py::handle* next = dtypes;
    for (const char* known : {"float32", "bfloat16", "float16", "float64", "bool", "uint8", "int32", "int64"}) {
      *next++ = py::object(torch.attr(known)).release();
    }
  }
};

py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

Tensor read_tensor(const Torch& torch, py::handle object) {
  Tensor tensor;
  const py::tuple shape = py::getattr(object, torch.shape), strides = call_method(object, torch.stride);
  require(shape.size() <= Tensor::kMaxDims, "a kernel's operand has too many axes");
  tensor.ndim = int(shape.size());
  bool empty = false;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    tensor.size[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
    tensor.stride[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), axis));
    empty |= tensor.size[axis] == 0;
  }
  tensor.data = PyLong_AsVoidPtr(call_method(object, torch.data_ptr).ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  require(tensor.data || empty, "a kernel's operand has no storage");
  const py::object dtype = py::getattr(object, torch.dtype);
  for (int known = 0; known < int(Dtype::kOther); ++known) {
    if (dtype.is(torch.dtypes[known])) tensor.dtype = Dtype(known);
  }
  return tensor;
}

struct PythonCall final : Call {
  const Torch& torch;
  std::vector<Argument> arguments;
  py::handle first_tensor;
  long tensor_device = 0;
  std::vector<py::object> workspaces;

  PythonCall(const Torch& names, Stream target, const py::tuple& values) : torch(names) {
    stream = target;
    arguments.reserve(values.size());
    for (const py::handle value : values) arguments.push_back(read(value));
  }

  Argument read(py::handle value) {
    if (PyLong_Check(value.ptr())) return value.cast<int64_t>();
    if (value.is_none()) return Tensor();
    if (!PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor.ptr()))) {
      return value.cast<double>();
    }
    const long device = call_method(value, torch.get_device).cast<long>();
    if (!first_tensor) first_tensor = value, tensor_device = device;
    require(device == tensor_device, "all tensors must be on the same device");
    return read_tensor(torch, value);
  }

  void* workspace(size_t bytes) override {
    const py::gil_scoped_acquire gil;
    workspaces.push_back(first_tensor.attr("new_empty")(bytes, py::arg("dtype") = torch.dtypes[int(Dtype::kUint8)]));
    return PyLong_AsVoidPtr(call_method(workspaces.back(), torch.data_ptr).ptr());
  }
};

void define(py::module_& module) {
  static const Torch torch;
  py::dict kernels;
  for (const auto& entry : Export::all()) {
    const Export::Function* function = &entry.second;
    const bool blocks = entry.first.rfind("cpu_", 0) == 0;  // a CUDA launch returns too soon to be worth the GIL
    kernels[entry.first.c_str()] = py::cpp_function([=](int device, uintptr_t stream, const py::tuple& arguments) {
      PythonCall call(torch, {device, reinterpret_cast<void*>(stream)}, arguments);
      std::optional<py::gil_scoped_release> released;
      if (blocks) released.emplace();
      const Values values = (*function)(call, call.arguments);
      released.reset();
      py::dict result;
      for (const auto& [name, value] : values) result[name.c_str()] = value;
      return result;
    });
  }
  module.attr("kernels") = kernels;
  module.def("describe", [](const std::string& name, int device) -> py::object {
    const auto found = Description::all().find(name);
    return found == Description::all().end() ? py::object(py::none()) : py::str(found->second(device));
  });
}

}  // namespace
}  // namespace hitfast

PYBIND11_MODULE(HITFAST_MODULE, module) { hitfast::define(module); }
