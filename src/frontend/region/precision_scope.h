#pragma once

#include <utility>

#include "dispatch/policy.h"
#include "frontend/cpython/call_context.h"
#include "frontend/region/session.h"

namespace respool {

// Gives this thread's policy the precision of a model, if it has one, during a call. Only the model's outermost call
// does so, so that a policy which its forward sets still holds in its submodules.
class PrecisionScope {
 public:
  explicit PrecisionScope(const Session& session) {
    if (!session.precision || active_ == &session) return;
    outer_session_ = std::exchange(active_, &session);
    outer_precision_ = std::exchange(thread_policy().precision, *session.precision);
  }
  PrecisionScope(const PrecisionScope&) = delete;
  PrecisionScope& operator=(const PrecisionScope&) = delete;
  ~PrecisionScope() {
    if (!outer_precision_) return;
    active_ = outer_session_;
    thread_policy().precision = *outer_precision_;
  }

 private:
  const Session*& active_ = CallContext::current().precision_session;
  const Session* outer_session_ = nullptr;
  std::optional<Precision> outer_precision_;
};

}  // namespace respool
