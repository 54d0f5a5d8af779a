#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SDPBackend.h>

#include "engine/aten/aten_call.h"
#include "engine/aten/compat.h"

namespace respool {

// The modes that a model may switch for a part of its call, as `no_grad`, `autocast` and `sdpa_kernel` do.
struct CallMode {
  // These are the process's, not the thread's.
  struct Attention {
    std::array<bool, 5> is_on{};
    compat::FlashVersions flash_versions{};
    std::array<at::SDPBackend, at::num_sdp_backends> order{};
    bool operator==(const Attention&) const = default;
  };

  OpMode op;
  bool autocast_cache = false;
  at::impl::TorchFunctionDisabledState function_modes = at::impl::TorchFunctionDisabledState::ENABLED;
  Attention attention;

  static CallMode current();
  // Goes to this mode from the one that the thread is in.
  void enter(const CallMode& from) const;
  bool operator==(const CallMode&) const = default;
};

}  // namespace respool
