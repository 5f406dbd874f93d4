// Binds kernels/gaussian_kl.cu.
#include "gaussian_kl.h"

#include "binding.h"

namespace hitfast::gaussian {
namespace {

Operand read_operand(const Tensor& tensor, const Problem& problem) {
  require(tensor.ndim == kAxes && tensor.dtype <= Dtype::kFloat16, "gaussian_kl got an unsupported operand");
  Operand operand{tensor.data, tensor.dtype, {}};
  for (int axis = 0; axis < kAxes; ++axis) {
    if (tensor.size[axis] == 1) continue;
    require(tensor.size[axis] == problem.size[axis], "the operands of gaussian_kl do not broadcast");
    operand.stride[axis] = tensor.stride[axis];
  }
  return operand;
}

using Parameters = const Tensor* const[kParameters];

Problem read_problem(Parameters parameters) {
  Problem problem{};
  for (int i = 0; i < kParameters; ++i) {
    const int64_t* size = parameters[i]->size;
    for (int axis = 0; axis < kAxes; ++axis) problem.size[axis] = std::max(problem.size[axis], size[axis]);
  }
  for (int i = 0; i < kParameters; ++i) problem.parameter[i] = read_operand(*parameters[i], problem);
  return problem;
}

void run_forward(Call& call, const Tensor& mean1, const Tensor& logvar1, const Tensor& mean2, const Tensor& logvar2,
                 const Tensor& kl) {
  Parameters parameters = {&mean1, &logvar1, &mean2, &logvar2};
  const Problem problem = read_problem(parameters);
  forward(problem, kl.dense<float>(Dtype::kFloat32, {problem.size[0], problem.size[1]}), call.stream);
}

void run_backward(Call& call, const Tensor& mean1, const Tensor& logvar1, const Tensor& mean2, const Tensor& logvar2,
                  const Tensor& grad_kl, const Tensor& grad_mean1, const Tensor& grad_logvar1, const Tensor& grad_mean2,
                  const Tensor& grad_logvar2) {
  Parameters parameters = {&mean1, &logvar1, &mean2, &logvar2};
  Parameters outputs = {&grad_mean1, &grad_logvar1, &grad_mean2, &grad_logvar2};
  const Problem problem = read_problem(parameters);
  Gradients gradients;
  for (int i = 0; i < kParameters; ++i) {
    if (!*outputs[i]) continue;
    Gradient& gradient = gradients.of[i];
    for (int axis = 0; axis < kAxes; ++axis) gradient.size[axis] = parameters[i]->size[axis];
    gradient.dtype = parameters[i]->dtype;
    gradient.data = outputs[i]->dense(gradient.dtype, {gradient.size[0], gradient.size[1], gradient.size[2]});
    gradient.plan(problem);
    if (gradient.parts == 1) continue;
    gradient.partials = static_cast<float*>(call.workspace(sizeof(float) * gradient.parts * gradient.elements()));
  }
  const void* upstream = grad_kl.strided(Dtype::kFloat32, {problem.size[0], problem.size[1]});
  backward(problem, {upstream, Dtype::kFloat32, {grad_kl.stride[0], grad_kl.stride[1], 0}}, gradients, call.stream);
}

const Export forward_export("cuda_gaussian_kl", run_forward);
const Export backward_export("cuda_gaussian_kl_backward", run_backward);

}  // namespace
}  // namespace hitfast::gaussian
