#include "engine/modes.h"

#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/forward_grad.h>

#include <cfenv>

#include "engine/autocast.h"
#include "engine/compat.h"
#include "kernels/registry.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace respool {
namespace {

template <typename... Values>
void append(std::vector<int64_t>& key, Values... values) {
  (key.push_back(static_cast<int64_t>(values)), ...);
}

// Rounding, and torch.set_flush_denormal.
int64_t float_control() {
#if defined(__x86_64__)
  constexpr unsigned kExceptionFlags = 0x3f;
  return _mm_getcsr() & ~kExceptionFlags;
#else
  const volatile float denormal = 1e-40F;
  return std::fegetround() * 2 + (denormal * 2 == 0);
#endif
}

}  // namespace

void append_kernel_settings(std::vector<int64_t>& key) {
  at::Context& c = at::globalContext();
  append(key, c.userEnabledCuDNN(), c.benchmarkCuDNN(), c.deterministicCuDNN(), c.userEnabledMkldnn(),
         c.deterministicMkldnn(), c.userEnabledNNPACK(), c.deterministicAlgorithms(),
         c.deterministicAlgorithmsWarnOnly(), c.deterministicFillUninitializedMemory(), c.allowFP16ReductionCuBLAS(),
         c.allowBF16ReductionCuBLAS(), c.allowFP16AccumulationCuBLAS(), c.allowFP16ReductionCPU(),
         c.linalgPreferredBackend(), c.blasPreferredBackend(), c._SMCarveout_EXPERIMENTAL().value_or(-1),
         at::get_num_threads(), c10::get_default_dtype_as_scalartype(), float_control());
  for (const auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
    for (const auto op : {at::Float32Op::CONV, at::Float32Op::RNN, at::Float32Op::MATMUL}) {
      append(key, c.float32Precision(backend, op));
    }
  }
  compat::append_newer_settings(c, key);
}

void append_modes(std::vector<int64_t>& key) {
  append_kernel_settings(key);
  at::Context& c = at::globalContext();
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  append(key, autograd.get_grad_mode(), autograd.get_inference_mode(), autograd.get_fw_grad_mode(),
         keys.included_.raw_repr(), keys.excluded_.raw_repr(), at::impl::PythonTorchFunctionTLS::get_disabled_state(),
         c.userEnabledFlashSDP(), c.userEnabledFA3SDP(), c.userEnabledMemEfficientSDP(), c.userEnabledMathSDP(),
         c.userEnabledCuDNNSDP(), c.userEnabledOverrideableSDP(), c.allowFP16BF16ReductionMathSDP());
  for (const at::SDPBackend backend : c.sDPPriorityOrder()) append(key, backend);
  for (const c10::DeviceType device : kAutocastDevices) append(key, at::autocast::get_autocast_dtype(device));
  Registry::global().append_key(thread_policy(), key);
}

const char* blocking_mode() {
  using c10::DispatchKey;
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  if (c10::impl::TorchDispatchModeTLS::any_modes_set()) return "a TorchDispatchMode is active";
  if (torch::autograd::ForwardADLevel::try_get_by_idx(0)) return "forward-mode differentiation is on";
  if (keys.included_.has(DispatchKey::Tracer)) return "torch.jit.trace is running";
  constexpr c10::DispatchKeySet transforms({DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::Functionalize,
                                            DispatchKey::VmapMode, DispatchKey::Fake, DispatchKey::PreDispatch});
  if (keys.included_.has_any(transforms)) return "a torch transform such as vmap or export is active";
  return keys.excluded_.has(compat::kRecorderKey) ? "it is called from inside an operator" : nullptr;
}

int current_device_index(int8_t device_type) {
  return c10::impl::VirtualGuardImpl(static_cast<c10::DeviceType>(device_type)).getDevice().index();
}

}  // namespace respool
