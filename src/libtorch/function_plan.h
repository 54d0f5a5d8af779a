#pragma once

#include <respool/accelerated.h>

#include "engine/record/recorder.h"
#include "engine/replay/cached_plan.h"
#include "libtorch/tensor_call.h"

namespace respool {

// A call of an accelerated C++ function, as its plan cache sees it.
class FunctionCall : public PlannedCall {
 public:
  FunctionCall(const Tensors& arguments, const Tensors& state, const TensorCall& tensors, const Stopwatch& clock)
      : PlannedCall(tensors.inputs, clock), arguments(arguments), state(state), tensors_(tensors) {}

  const std::vector<int64_t>& key() const { return tensors_.key; }

  // After the function has run. Throws FallbackReason if the key is no longer what it was.
  virtual void check_unchanged() = 0;

  const Tensors& arguments;
  const Tensors& state;
  Tensors results;

 private:
  const TensorCall& tensors_;
};

// A plan for a C++ function. All of its guards are in its key.
class FunctionPlan final : public CachedPlan {
 public:
  using Key = std::vector<int64_t>;
  using Call = FunctionCall;
  // For each result, its place among the recording's outputs; none for an undefined tensor.
  using Results = std::vector<std::optional<size_t>>;

  // Declares the call's results to the recorder. Throws FallbackReason if no plan can be made of the recording.
  static Results finish_recording(FunctionCall& call, Recorder& recorder);

  FunctionPlan(FunctionCall& call, Recorder& recorder, Results results, std::shared_ptr<MemoryPools> pools);

  // What PlanCache asks for.
  const Key& key() const { return key_; }
  bool accepts(const FunctionCall& call) const { return !program().has_hidden_aliases(call.inputs); }
  Outcome replay(FunctionCall& call);
  Verdict verify(FunctionCall& call);

 private:
  Tensors results_in(Frame& frame) const;

  Key key_;
  Results results_;
};

}  // namespace respool
