// Binds kernels/gaussian_kl.cu.
#include "gaussian_kl.h"

#include <array>

#include "binding.h"

namespace hitfast::gaussian {
namespace {

using Parameters = std::array<Tensor, kParameters>;

// Adds leading axes of size 1, as broadcasting does. A view made in Python would cost more than the launch.
Tensor with_axes(const Tensor& tensor, int count = kAxes) {
  require(tensor && tensor.ndim <= count, "an operand of gaussian_kl has too many axes");
  Tensor padded = tensor;
  padded.ndim = count;
  for (int axis = 0; axis < count; ++axis) {
    const int own = axis - (count - tensor.ndim);
    padded.size[axis] = own < 0 ? 1 : tensor.size[own];
    padded.stride[axis] = padded.size[axis] == 1 ? 0 : tensor.stride[own];
  }
  return padded;
}

Problem read_problem(const Parameters& parameters) {
  Problem problem{{}, {1, 1, 1}};
  for (int i = 0; i < kParameters; ++i) {
    const Tensor tensor = with_axes(parameters[i]);
    require(tensor.dtype <= Dtype::kFloat16, "gaussian_kl takes float32, bfloat16 or float16");
    problem.parameter[i] = {tensor.data, tensor.dtype, {tensor.stride[0], tensor.stride[1], tensor.stride[2]}};
    for (int axis = 0; axis < kAxes; ++axis) {
      int64_t& size = problem.size[axis];
      if (size == 1) size = tensor.size[axis];
      require(size > 0 && (tensor.size[axis] == 1 || tensor.size[axis] == size), "the operands do not broadcast");
    }
  }
  return problem;
}

Gradient read_gradient(Call& call, const Tensor& output, const Tensor& parameter, const Problem& problem) {
  const auto& size = parameter.size;
  void* data = with_axes(output).dense(parameter.dtype, {size[0], size[1], size[2]});
  Gradient gradient{data, parameter.dtype, {size[0], size[1], size[2]}};
  gradient.plan(problem);
  if (gradient.parts > 1) {
    gradient.partials = static_cast<float*>(call.workspace(sizeof(float) * gradient.parts * gradient.elements()));
  }
  return gradient;
}

void run_forward(Call& call, const Tensor& mean1, const Tensor& logvar1, const Tensor& mean2, const Tensor& logvar2,
                 const Tensor& kl) {
  const Problem problem = read_problem({mean1, logvar1, mean2, logvar2});
  forward(problem, with_axes(kl, 2).dense<float>(Dtype::kFloat32, {problem.size[0], problem.size[1]}), call.stream);
}

void run_backward(Call& call, const Tensor& mean1, const Tensor& logvar1, const Tensor& mean2, const Tensor& logvar2,
                  const Tensor& grad_kl, const Tensor& grad_mean1, const Tensor& grad_logvar1, const Tensor& grad_mean2,
                  const Tensor& grad_logvar2) {
  const Parameters parameters{mean1, logvar1, mean2, logvar2};
  const Parameters outputs{grad_mean1, grad_logvar1, grad_mean2, grad_logvar2};
  const Problem problem = read_problem(parameters);
  Gradients gradients;
  for (int i = 0; i < kParameters; ++i) {
    if (outputs[i]) gradients.of[i] = read_gradient(call, outputs[i], with_axes(parameters[i]), problem);
  }
  const Tensor upstream = with_axes(grad_kl, 2);
  const void* data = upstream.strided(Dtype::kFloat32, {problem.size[0], problem.size[1]});
  backward(problem, {data, Dtype::kFloat32, {upstream.stride[0], upstream.stride[1], 0}}, gradients, call.stream);
}

const Export forward_export("cuda_gaussian_kl", run_forward);
const Export backward_export("cuda_gaussian_kl_backward", run_backward);

}  // namespace
}  // namespace hitfast::gaussian
