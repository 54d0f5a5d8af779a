#include "frontend/script/call_mode.h"

#include <ATen/Context.h>

namespace respool {

CallMode CallMode::current() {
  at::Context& c = at::globalContext();
  CallMode mode{OpMode::current(),
                at::autocast::is_autocast_cache_enabled(),
                at::impl::PythonTorchFunctionTLS::get_disabled_state(),
                {{c.userEnabledFlashSDP(), c.userEnabledMemEfficientSDP(), c.userEnabledMathSDP(),
                  c.userEnabledCuDNNSDP(), c.userEnabledOverrideableSDP()},
                 compat::flash_versions(c),
                 c.sDPPriorityOrder()}};
  mode.op.included = mode.op.included.remove(compat::kRecorderKey);
  return mode;
}

void CallMode::enter(const CallMode& from) const {
  const bool is_recorded = c10::impl::tls_is_dispatch_key_included(compat::kRecorderKey);
  op.enter();
  c10::impl::tls_set_dispatch_key_included(compat::kRecorderKey, is_recorded);
  at::autocast::set_autocast_cache_enabled(autocast_cache);
  at::impl::PythonTorchFunctionTLS::set_disabled_state(function_modes);
  if (attention == from.attention) return;
  at::Context& c = at::globalContext();
  const auto& [flash, efficient, math, cudnn, overrideable] = attention.is_on;
  c.setSDPUseFlash(flash);
  compat::set_flash_versions(c, attention.flash_versions);
  c.setSDPUseMemEfficient(efficient);
  c.setSDPUseMath(math);
  c.setSDPUseCuDNN(cudnn);
  c.setSDPUseOverrideable(overrideable);
  std::vector<int64_t> order;
  for (const at::SDPBackend backend : attention.order) order.push_back(static_cast<int64_t>(backend));
  c.setSDPPriorityOrder(order);
}

}  // namespace respool
