#include "libtorch/kernel_definitions.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include "libtorch/kernel_checks.h"

namespace respool::definitions {
namespace {

IntArrayRef last_sizes(const Tensor& x, size_t count = 1) { return x.sizes().slice(x.sizes().size() - count); }

// `value` with the dtype and the memory order of `x`.
Tensor like(const Tensor& x, const Tensor& value) {
  Tensor result = at::empty_like(x);
  return value.dtype() == x.dtype() && value.strides() == result.strides() ? value : result.copy_(value);
}

Tensor normalize(const Tensor& x, const Tensor& weight, double eps) {
  const Tensor wide = x.to(c10::promoteTypes(x.scalar_type(), at::kFloat));
  Tensor normed = wide.mul(wide.pow(2).mean(-1, true).add(eps).rsqrt()).to(x.scalar_type());
  return weight.defined() ? weight.mul(normed).to(x.scalar_type()) : normed;
}

// `formula` gets two functions, which take the part in hand of a tensor with a row for each token, and of one with a
// row for each segment.
template <typename Formula>
Tensor by_segments(const Tensor& x, IntArrayRef segments, const Formula& formula) {
  const auto whole = [](const Tensor& tensor) { return tensor; };
  if (segments.empty()) return like(x, formula(whole, whole));
  if (x.size(-2) == 0) return at::empty_like(x);
  if (segments.size() == 1) {
    const auto frames = [&](const Tensor& tensor) { return tensor.unflatten(-2, {-1, segments[0]}); };
    return like(x, formula(frames, [](const Tensor& rows) { return rows.unsqueeze(-2); }).flatten(-3, -2));
  }
  Tensor result = at::empty_like(x);
  for (int64_t index = 0, start = 0; index < std::ssize(segments); start += segments[index++]) {
    const auto tokens = [&](const Tensor& tensor) { return tensor.narrow(-2, start, segments[index]); };
    tokens(result).copy_(formula(tokens, [&](const Tensor& rows) { return rows.narrow(-2, index, 1); }));
  }
  return result;
}

Tensor modulate(const Tensor& x, const Tensor& values, const Tensor& scale, const Tensor& shift, IntArrayRef segments) {
  return by_segments(x, segments, [&](const auto& tokens, const auto& row) {
    Tensor scaled = tokens(values).mul(row(scale).add(1));
    return shift.defined() ? scaled.add(row(shift)) : scaled;
  });
}

KernelChecks check_modulation(const char* kernel, const Tensor& x, const Tensor& scale, const Tensor& shift,
                              IntArrayRef segments) {
  KernelChecks check(kernel, x);
  check.given("scale", scale);
  check.rows("scale", scale, segments);
  check.rows("shift", shift, segments);
  return check;
}

Tensor rotate_by_complex(const Tensor& x, const Tensor& table) {
  Tensor wide = x.to(c10::promoteTypes(x.scalar_type(), c10::toRealValueType(table.scalar_type())));
  // Complex numbers need an even offset and even strides, which only a copy is sure to have.
  if (wide.is_same(x) || x.stride(-1) != 1) wide = wide.clone(at::MemoryFormat::Contiguous);
  const Tensor pairs = at::view_as_complex(wide.unflatten(-1, {x.size(-1) / 2, 2}));
  return like(x, at::view_as_real(pairs.mul(table)).flatten(-2));
}

Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved) {
  if (!sin.defined()) return rotate_by_complex(x, cos);
  const int64_t half = x.size(-1) / 2;
  const auto side = [&](const Tensor& tensor, int64_t which) {
    if (tensor.size(-1) == half) return tensor;
    return interleaved ? tensor.slice(-1, which, std::nullopt, 2) : tensor.narrow(-1, which * half, half);
  };
  Tensor result = at::empty_like(x);
  side(result, 0).copy_(side(x, 0).mul(side(cos, 0)).sub(side(x, 1).mul(side(sin, 0))));
  side(result, 1).copy_(side(x, 1).mul(side(cos, 1)).add(side(x, 0).mul(side(sin, 1))));
  return result;
}

}  // namespace

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  const KernelChecks check("rms_norm", x);
  check.shaped("weight", weight, last_sizes(x));
  return like(x, normalize(x, weight, eps));
}

Tensor layer_norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& weight,
                           const Tensor& bias, double eps, IntArrayRef segments) {
  const KernelChecks check = check_modulation("layer_norm_modulate", x, scale, shift, segments);
  check.shaped("weight", weight, last_sizes(x));
  check.shaped("bias", bias, last_sizes(x));
  c10::ScalarType wide = x.scalar_type();
  for (const Tensor* tensor : {&scale, &weight, &bias}) {
    if (tensor->defined()) wide = c10::promoteTypes(wide, tensor->scalar_type());
  }
  const auto widen = [&](const Tensor& tensor) { return tensor.defined() ? tensor.to(wide) : tensor; };
  return modulate(x, at::layer_norm(widen(x), last_sizes(x), widen(weight), widen(bias), eps), scale, shift, segments);
}

Tensor rms_norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& weight, double eps,
                         IntArrayRef segments) {
  const KernelChecks check = check_modulation("rms_norm_modulate", x, scale, shift, segments);
  check.shaped("weight", weight, last_sizes(x));
  return modulate(x, normalize(x, weight, eps), scale, shift, segments);
}

Tensor scale_shift(const Tensor& x, const Tensor& scale, const Tensor& shift, IntArrayRef segments) {
  check_modulation("scale_shift", x, scale, shift, segments);
  return modulate(x, x, scale, shift, segments);
}

Tensor gated_residual(const Tensor& x, const Tensor& update, const Tensor& gate, IntArrayRef segments) {
  const KernelChecks check("gated_residual", x);
  check.given("update", update);
  check.given("gate", gate);
  check.shaped("update", update, x.sizes());
  check.rows("gate", gate, segments);
  return by_segments(x, segments,
                     [&](const auto& tokens, const auto& row) { return tokens(x).add(row(gate).mul(tokens(update))); });
}

Tensor swiglu(const Tensor& x, const Tensor& up) {
  const KernelChecks check("swiglu", x);
  check.shaped("up", up, x.sizes());
  return like(x, at::silu(x).mul(up));
}

Tensor geglu(const Tensor& x, const Tensor& up, bool with_tanh) {
  const KernelChecks check("geglu", x);
  check.shaped("up", up, x.sizes());
  return like(x, at::gelu(x, with_tanh ? "tanh" : "none").mul(up));
}

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved) {
  KernelChecks("rope", x).tables(cos, sin, interleaved);
  return rotate(x, cos, sin, interleaved);
}

Tensor rms_norm_rope(const Tensor& x, const Tensor& weight, const Tensor& cos, const Tensor& sin, bool interleaved,
                     double eps) {
  const KernelChecks check("rms_norm_rope", x);
  const bool spans_heads = weight.defined() && weight.dim() == 2 && x.dim() >= 2;
  check.shaped("weight", weight, last_sizes(x, spans_heads ? 2 : 1));
  check.tables(cos, sin, interleaved);
  const Tensor normed = spans_heads ? normalize(x.flatten(-2), weight.flatten(), eps).unflatten(-1, last_sizes(x, 2))
                                    : normalize(x, weight, eps);
  return like(x, rotate(normed, cos, sin, interleaved));
}

Tensor group_norm_silu(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, double eps) {
  const KernelChecks check("group_norm_silu", x, 2);
  check.require(groups >= 1 && x.size(1) % groups == 0, "groups is ", groups, ", but x has shape ", x.sizes(),
                ": it must divide the channels");
  for (const auto& [name, tensor] : {std::pair("weight", &weight), std::pair("bias", &bias)}) {
    check.shaped(name, *tensor, x.size(1));
    TORCH_CHECK_TYPE(!tensor->defined() || tensor->dtype() == x.dtype(), "respool::kernels::group_norm_silu: ", name,
                     " is ", tensor->scalar_type(), ", but x is ", x.scalar_type());
  }
  return like(x, at::silu(at::group_norm(x, groups, weight, bias, eps)));
}

}  // namespace respool::definitions
