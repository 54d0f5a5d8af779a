#pragma once

#include "base/scoped.h"
#include "engine/replay/planned_call.h"
#include "frontend/cpython/call_context.h"
#include "frontend/region/invocation.h"

namespace respool {

// A call from Python, as its region's plan cache sees it. The lock is the GIL.
class PythonCall : public PlannedCall {
 public:
  PythonCall(const Invocation& invocation, const CallKey& call_key, const Session& session)
      : PlannedCall(call_key.inputs(), invocation.clock),
        invocation(invocation),
        call_key(call_key),
        session(session) {}

  const Signature& key() const { return call_key.signature(); }
  const FlatArguments& arguments() const { return call_key.arguments(); }

  void run_eagerly() override {
    const Scoped bypass(CallContext::current().bypasses_regions, true);
    result = invocation.run_python();
  }

  void fall_back(FallbackReason, bool) override {}

  void unlocked(c10::function_ref<void()> work) override {
    const py::gil_scoped_release released;
    work();
  }

  const Invocation& invocation;
  const CallKey& call_key;
  const Session& session;
  py::object result;
};

}  // namespace respool
