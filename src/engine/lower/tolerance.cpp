#include "engine/lower/tolerance.h"

#include "engine/aten/tensors.h"

namespace respool {
namespace {

double norm_of(const at::Tensor& tensor) { return tensor.norm(2, at::kDouble).item<double>(); }

}  // namespace

bool is_near(const at::Tensor& ours, const at::Tensor& eager, DType dtype) {
  if (!eager.is_floating_point() || eager.element_size() == 1) return same_bits(ours, eager);
  const auto finite_part = [](const at::Tensor& tensor) { return tensor.nan_to_num(0, 0, 0).to(at::kFloat); };
  const auto other_part = [](const at::Tensor& tensor) {
    return tensor.mul(tensor.isfinite().logical_not()).nan_to_num(1);
  };
  if (!other_part(ours).equal(other_part(eager))) return false;
  const at::Tensor expected = finite_part(eager);
  return norm_of(finite_part(ours).sub_(expected)) <= (dtype == DType::BF16 ? 0x1p-6 : 0x1p-9) * norm_of(expected);
}

bool is_as_accurate(const at::Tensor& ours, const at::Tensor& eager, const at::Tensor& in_float64) {
  constexpr double kMarginForChance = 1.05;
  return norm_of(in_float64.sub(ours)) <= kMarginForChance * norm_of(in_float64.sub(eager));
}

}  // namespace respool
