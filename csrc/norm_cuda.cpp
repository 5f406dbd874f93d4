#include "norm_binding.h"
#include "norm_plan.h"

namespace hitfast {
namespace {

void run(Call& call, const NormParams& params) {
  const NormPlan plan = plan_norm(shape_of(params), device_info(call.stream.device));
  require(plan.blocks <= INT_MAX, "a norm's operand needs too many blocks");
  void* workspace = plan.workspace_bytes ? call.workspace(plan.workspace_bytes) : nullptr;
  launch_norm(params, plan, static_cast<Sums*>(workspace), call.stream);
}

void run_in_blocks(Call& call, NormParams p, const Tensor& input_bias) {
  const auto dense = [&](const MapView& view) {
    return view.pixel == p.channels && view.row == int64_t(p.width) * p.channels && view.repeat.value == 1;
  };
  require(p.channels_last && dense(p.x) && (!p.backward || dense(p.out)), "blocks must be dense and channels-last");
  require((p.height | p.width) % 2 == 0 && shape_of(p).vector > 1, "blocks must be whole, and of whole vectors");
  if (p.backward) input_bias.dense(input_bias.dtype, {p.samples, p.channels});
  p.in_blocks = true, p.input_bias = channel_view(input_bias, p);
  run(call, p);
}

// Only the statistics of an instance norm of channels-last x, for a kernel that applies them as it loads x.
void instance_statistics(Call& call, const Tensor& x, const Tensor& statistics, float eps) {
  NormParams p = begin_params(x, statistics, x.size[0], true);
  p.eps = eps, p.degrees_of_freedom = float(p.height * p.width);
  join_rows(p);
  run(call, p);
}

// The plan for a shape, which need not fit in memory.
Values describe_plan(Call& call, int64_t samples, int64_t channels, int64_t pixels, int element_bytes, int vector,
                     int operands, bool channels_last, bool per_sample) {
  const NormShape shape{samples, channels, pixels, element_bytes, vector, operands, channels_last, per_sample};
  const NormPlan plan = plan_norm(shape, device_info(call.stream.device));
  return {{"launches", plan.fused ? 1 : 2 + plan.merge},
          {"blocks", plan.blocks},
          {"tile_channels", plan.tile_channels},
          {"groups", plan.groups},
          {"chunks", plan.chunks},
          {"chunk_steps", plan.chunk_steps},
          {"items", plan.items},
          {"shared_bytes", plan.shared_bytes}};
}

const Export norm_export("cuda_norm", norm<run>);
const Export blocks_export("cuda_norm_in_blocks", norm<run_in_blocks, const Tensor&>);
const Export statistics_export("cuda_instance_statistics", instance_statistics);
const Export plan_export("cuda_norm_plan", describe_plan);

}  // namespace
}  // namespace hitfast
