#pragma once

#include "frontend/region/invocation.h"

namespace respool {

inline constexpr const char* kKeepToFewSizes = "Keep to a few sizes and numbers, as by padding: each then gets a plan.";

// Tells how a region's last two recorded calls differ, for when its calls keep missing for no other known cause.
class CallChanges {
 public:
  void note(const CallKey& key);
  const FallbackReason& cause() const { return cause_; }

 private:
  FallbackReason compare(const CallKey& key, const std::vector<CallKey::Part>& parts) const;

  Signature signature_;
  std::vector<CallKey::Part> parts_;
  FallbackReason cause_{"its arguments or modes keep changing", "", {}};
};

}  // namespace respool
