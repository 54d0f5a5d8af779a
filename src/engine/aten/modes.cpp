#include "engine/aten/modes.h"

#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/forward_grad.h>

#include <cfenv>

#include "cuda/library.h"
#include "dispatch/registry.h"
#include "engine/aten/autocast.h"
#include "engine/aten/cached_casts.h"
#include "engine/aten/compat.h"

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

// Autocast's type for every kind of device, in one word.
int64_t autocast_types() {
  uint64_t hash = 0;
  for (int device = 0; device < c10::COMPILE_TIME_MAX_DEVICE_TYPES; ++device) {
    hash = hash * 67 + static_cast<uint64_t>(at::autocast::get_autocast_dtype(static_cast<c10::DeviceType>(device)));
  }
  return static_cast<int64_t>(hash);
}

// The functions of torch's CUDA library that tell cuBLAS's settings. The engine does not link that library.
struct BlasSettings {
  size_t (*workspace_bytes)();
  size_t (*lt_workspace_bytes)();
  void* (*tuning_context)();
  bool (*is_tunable)(const void* context);
  bool (*is_tuning)(const void* context);

  BlasSettings() {
    const cuda::Library library("libtorch_cuda.so", "libtorch_cuda.so");
    library.bind(workspace_bytes, "_ZN2at4cuda22getChosenWorkspaceSizeEv");
    library.bind(lt_workspace_bytes, "_ZN2at4cuda26getCUDABlasLtWorkspaceSizeEv");
    library.bind(tuning_context, "_ZN2at4cuda7tunable16getTuningContextEv");
    library.bind(is_tunable, "_ZNK2at4cuda7tunable13TuningContext18IsTunableOpEnabledEv");
    library.bind(is_tuning, "_ZNK2at4cuda7tunable13TuningContext15IsTuningEnabledEv");
  }
};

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
         c.userEnabledFlashSDP(), c.userEnabledMemEfficientSDP(), c.userEnabledMathSDP(), c.userEnabledCuDNNSDP(),
         c.userEnabledOverrideableSDP(), c.allowFP16BF16ReductionMathSDP());
  for (const at::SDPBackend backend : c.sDPPriorityOrder()) append(key, backend);
  append(key, at::autocast::is_autocast_cache_enabled(), autocast_cache_outlives_call(), autocast_types());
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
  constexpr c10::DispatchKeySet known_autocast(
      {DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA, DispatchKey::AutocastXPU, DispatchKey::AutocastMPS});
  if (!(keys.excluded_ | known_autocast).has_all(c10::autocast_dispatch_keyset)) {
    return "autocast is on for a kind of device that respool does not know";
  }
  if (keys.included_.has_any(transforms)) return "a torch transform such as vmap or export is active";
  return keys.excluded_.has(compat::kRecorderKey) ? "it is called from inside an operator" : nullptr;
}

void append_device_settings(Device device, std::vector<int64_t>& key) {
  key.push_back(c10::impl::VirtualGuardImpl(static_cast<c10::DeviceType>(device.native_type)).getDevice().index());
  if (!device.is_cuda()) return;
  static const BlasSettings blas;
  const void* tuning = blas.tuning_context();
  append(key, blas.workspace_bytes(), blas.lt_workspace_bytes(), blas.is_tunable(tuning), blas.is_tuning(tuning));
}

}  // namespace respool
