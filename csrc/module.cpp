// The Python module. It reads tensors through DLPack, so one binary loads beside any torch.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <optional>

#include "binding.h"
#include "dlpack_exchange.h"

#ifndef HITFAST_MODULE
#define HITFAST_MODULE _C
#endif

namespace py = pybind11;

namespace hitfast {
namespace {

// Looked up once, and never released: they must outlive every call, up to the interpreter's exit.
struct Torch {
  py::handle tensor, uint8;
  const dlpack::Exchange* exchange;

  Torch() {
    const py::module_ torch = py::module_::import("torch");
    tensor = py::object(torch.attr("Tensor")).release(), uint8 = py::object(torch.attr("uint8")).release();
    exchange = py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<dlpack::Exchange>();
    require(exchange->major_version == dlpack::kMajorVersion && exchange->view, "this torch has another DLPack API");
  }

  dlpack::View view(py::handle object) const {
    dlpack::View view;
    if (exchange->view(object.ptr(), &view)) throw py::error_already_set();
    return view;
  }
};

Tensor tensor_of(const dlpack::View& view) {
  require(view.ndim <= Tensor::kMaxDims, "a kernel's operand has too many axes");
  require(view.data || std::count(view.shape, view.shape + view.ndim, 0), "a kernel's operand has no storage");
  Tensor tensor{static_cast<char*>(view.data) + view.byte_offset, view.dtype(), view.ndim};
  std::copy_n(view.shape, view.ndim, tensor.size), std::copy_n(view.strides, view.ndim, tensor.stride);
  return tensor;
}

struct PythonCall final : Call {
  const Torch& torch;
  std::vector<Argument> arguments;
  py::handle first_tensor;
  std::pair<int, int> tensor_device;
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
    const dlpack::View view = torch.view(value);
    const std::pair<int, int> device{view.device_type, view.device_id};
    if (!first_tensor) first_tensor = value, tensor_device = device;
    require(device == tensor_device, "all tensors must be on the same device");
    return tensor_of(view);
  }

  void* workspace(size_t bytes) override {
    const py::gil_scoped_acquire gil;
    workspaces.push_back(first_tensor.attr("new_empty")(bytes, py::arg("dtype") = torch.uint8));
    return tensor_of(torch.view(workspaces.back())).data;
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
