#include <c10/core/GradMode.h>
#include <c10/util/hash.h>
#include <respool/kernels.h>

#include <algorithm>
#include <bit>

#include "base/forks.h"
#include "base/lru_cache.h"
#include "engine/record/recorder.h"
#include "engine/replay/native_kernel.h"
#include "libtorch/kernel_checks.h"
#include "libtorch/kernel_definitions.h"
#include "libtorch/tensor_call.h"

namespace respool::kernels {
namespace {

std::atomic<int64_t> replays = 0;

struct Flat {
  std::vector<Tensor> tensors;
  std::vector<int64_t> numbers;

  void add(const Tensor& tensor) { tensors.push_back(tensor); }
  void add(double number) { numbers.push_back(std::bit_cast<int64_t>(number)); }
  void add(int64_t number) { numbers.push_back(number); }
  void add(bool flag) { numbers.push_back(flag); }
  void add(IntArrayRef list) { numbers.insert(numbers.end(), list.begin(), list.end()); }
};

std::shared_ptr<NativeKernel> kernel_for(const std::vector<int64_t>& key) {
  using Kernels = LruCache<std::vector<int64_t>, std::shared_ptr<NativeKernel>, c10::hash<std::vector<int64_t>>>;
  static ForkSafeMutex mutex;
  static auto* const kernels = new Kernels(kMaxNativeKernels);  // outlives torch's own statics
  const std::lock_guard lock(mutex);
  const std::shared_ptr<NativeKernel>* known = kernels->find(key);
  return known ? *known : kernels->put(key, std::make_shared<NativeKernel>());
}

// An accelerated function's own plan fuses the definition's ops with their neighbours.
Tensor dispatch(Flat& flat, bool in_place, NativeKernel::Definition definition) {
  const Tensor& x = flat.tensors[0];
  const auto is_apart = [&](const Tensor& tensor) { return tensor.defined() && tensor.device() != x.device(); };
  if (Recorder::is_recording() || !x.defined() || std::ranges::any_of(flat.tensors, is_apart)) return definition();
  const TensorCall call(flat.tensors, {}, std::move(flat.numbers));
  if (call.fallback_reason || !eligible_as({}, demand_of(flat.tensors))) return definition();
  const std::shared_ptr<NativeKernel> kernel = kernel_for(call.key);
  bool was_defined = false;
  Tensor result = kernel->run(call.inputs, [&] {
    was_defined = true;
    return definition();
  });
  if (was_defined) return result;
  ++replays;
  if (in_place && !x.is_inference()) x.unsafeGetTensorImpl()->bump_version();
  return in_place ? x : result;
}

template <bool kInPlace, typename Definition, typename... Others>
Tensor run(Definition* definition, const Tensor& x, const Others&... others) {
  Flat flat{{x}, {reinterpret_cast<int64_t>(definition), kInPlace}};
  (flat.add(others), ...);
  const auto needs_grad = [](const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); };
  // The backward pass needs the old values.
  const bool keeps_old = kInPlace && c10::GradMode::is_enabled() && std::ranges::any_of(flat.tensors, needs_grad);
  const auto kept = [&]<typename T>(const T& argument) -> T {
    if constexpr (std::is_same_v<T, Tensor>) return keeps_old && argument.defined() ? argument.clone() : argument;
    return argument;
  };
  return dispatch(flat, kInPlace, [&] {
    Tensor result = definition(kept(x), kept(others)...);
    return kInPlace ? x.copy_(result) : result;
  });
}

template <bool kInPlace, typename Definition, typename... Others>
Tensor run_gate(const char* name, Definition* definition, const Tensor& x, const Tensor& up, const Others&... others) {
  if (up.defined()) return run<kInPlace>(definition, x, up, others...);
  const KernelChecks check(name, x);
  check.require(x.size(-1) % 2 == 0, "x has shape ", x.sizes(), ", but without `up` its last dimension must be even");
  const int64_t half = x.size(-1) / 2;
  return run<kInPlace>(definition, x.narrow(-1, 0, half), x.narrow(-1, half, half), others...);
}

}  // namespace

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return run<false>(definitions::rms_norm, x, weight, eps);
}
Tensor rms_norm_(const Tensor& x, const Tensor& weight, double eps) {
  return run<true>(definitions::rms_norm, x, weight, eps);
}

Tensor layer_norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& weight,
                           const Tensor& bias, double eps, IntArrayRef segments) {
  return run<false>(definitions::layer_norm_modulate, x, scale, shift, weight, bias, eps, segments);
}
Tensor layer_norm_modulate_(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& weight,
                            const Tensor& bias, double eps, IntArrayRef segments) {
  return run<true>(definitions::layer_norm_modulate, x, scale, shift, weight, bias, eps, segments);
}

Tensor rms_norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& weight, double eps,
                         IntArrayRef segments) {
  return run<false>(definitions::rms_norm_modulate, x, scale, shift, weight, eps, segments);
}
Tensor rms_norm_modulate_(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& weight, double eps,
                          IntArrayRef segments) {
  return run<true>(definitions::rms_norm_modulate, x, scale, shift, weight, eps, segments);
}

Tensor scale_shift(const Tensor& x, const Tensor& scale, const Tensor& shift, IntArrayRef segments) {
  return run<false>(definitions::scale_shift, x, scale, shift, segments);
}
Tensor scale_shift_(const Tensor& x, const Tensor& scale, const Tensor& shift, IntArrayRef segments) {
  return run<true>(definitions::scale_shift, x, scale, shift, segments);
}

Tensor gated_residual(const Tensor& x, const Tensor& update, const Tensor& gate, IntArrayRef segments) {
  return run<false>(definitions::gated_residual, x, update, gate, segments);
}
Tensor gated_residual_(const Tensor& x, const Tensor& update, const Tensor& gate, IntArrayRef segments) {
  return run<true>(definitions::gated_residual, x, update, gate, segments);
}

Tensor swiglu(const Tensor& x, const Tensor& up) { return run_gate<false>("swiglu", definitions::swiglu, x, up); }
Tensor swiglu_(const Tensor& x, const Tensor& up) { return run_gate<true>("swiglu", definitions::swiglu, x, up); }

Tensor geglu(const Tensor& x, const Tensor& up, Gelu gelu) {
  return run_gate<false>("geglu", definitions::geglu, x, up, gelu == Gelu::Tanh);
}
Tensor geglu_(const Tensor& x, const Tensor& up, Gelu gelu) {
  return run_gate<true>("geglu", definitions::geglu, x, up, gelu == Gelu::Tanh);
}

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin, Pairs pairs) {
  return run<false>(definitions::rope, x, cos, sin, pairs == Pairs::Interleaved);
}
Tensor rope_(const Tensor& x, const Tensor& cos, const Tensor& sin, Pairs pairs) {
  return run<true>(definitions::rope, x, cos, sin, pairs == Pairs::Interleaved);
}

Tensor rms_norm_rope(const Tensor& x, const Tensor& weight, const Tensor& cos, const Tensor& sin, Pairs pairs,
                     double eps) {
  return run<false>(definitions::rms_norm_rope, x, weight, cos, sin, pairs == Pairs::Interleaved, eps);
}
Tensor rms_norm_rope_(const Tensor& x, const Tensor& weight, const Tensor& cos, const Tensor& sin, Pairs pairs,
                      double eps) {
  return run<true>(definitions::rms_norm_rope, x, weight, cos, sin, pairs == Pairs::Interleaved, eps);
}

Tensor group_norm_silu(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, double eps) {
  return run<false>(definitions::group_norm_silu, x, groups, weight, bias, eps);
}
Tensor group_norm_silu_(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, double eps) {
  return run<true>(definitions::group_norm_silu, x, groups, weight, bias, eps);
}

int64_t replayed_calls() { return replays; }

}  // namespace respool::kernels
