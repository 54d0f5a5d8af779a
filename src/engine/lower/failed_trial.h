#pragma once

#include <string>
#include <vector>

#include "base/add_once.h"
#include "engine/aten/tensors.h"

namespace respool {

// An op that stays ATen's because its fused form did not give ATen's bits.
struct FailedTrial {
  std::string op;
  std::string dtype;  // of its first tensor, as torch's Python names it
  Device device;
  int32_t file = -1;
  int32_t line = 0;

  bool operator==(const FailedTrial&) const = default;
};

using FailedTrials = std::vector<FailedTrial>;

inline void note_failed_trial(FailedTrials& failed, const Op& op, Device device) {
  const View& first = op.args.empty() ? op.results[0] : op.args[0];
  const std::string dtype(c10::getDtypeNames(torch_type(first)).first);
  add_once(failed, FailedTrial{op.name, dtype, device, op.site.file, op.site.line});
}

}  // namespace respool
