#pragma once

#include <memory>
#include <optional>

#include "dispatch/eligibility.h"
#include "frontend/cpython/python.h"
#include "frontend/region/cuda_pools.h"
#include "plan/plan.h"

#include "frontend/effects/recasts.h"

namespace respool {

class ModelBudget;

// What the regions of one accelerated model share.
struct Session {
  // A profile takes its own sessions through the last three, in which no entry is taken off its module.
  enum class Phase : uint8_t {
    Usual,
    Eager,
    Warming,
    Settled,  // nothing more is recorded or verified
  };

  py::object keys;             // the list of callables from `register_key`
  py::object install_entries;  // (module, session): gives entries to the submodules that have none
  RecastWeights recast_weights;
  py::object is_alone;      // (): false if another thread may be using a model
  py::object on_fallback;   // (module or function, `describe_fallback`), or None
  py::object on_gradients;  // likewise, for the first call that runs eager because gradients are on; may be null
  PlanOptions plan_options;
  std::optional<Precision> precision;  // for its plans, and for the named kernels in place of the caller's
  std::optional<bool> background;      // whether plans are made beside the calls; by default, those for CUDA
  // What the plans that scripts have made hold, in all. A profile's sessions count along.
  std::shared_ptr<int64_t> plan_bytes = std::make_shared<int64_t>();
  std::shared_ptr<MemoryPools> pools = make_cuda_pools();
  std::shared_ptr<ModelBudget> budget;  // may be null; a pipeline's models share it
  py::object audit;                     // (call): makes the call under an audit of the default device; may be null
  bool is_device_explicit = false;
  Phase phase = Phase::Usual;
  int64_t calls = 0;  // outermost ones
  int64_t replayed_calls = 0;
  double last_share = 0;  // of the last outermost call's ops that were replayed
};

}  // namespace respool
