#pragma once

#include <c10/util/FunctionRef.h>

#include "dispatch/eligibility.h"
#include "engine/weights/device_budget.h"
#include "plan/plan.h"

// What the tuner's trials share.
namespace respool {

struct Tuning {
  // RESPOOL_MATMULS can name one, which then takes all that it passes the trial for.
  enum class Form : uint8_t { Fastest, Aten, Wgmma, Mma, Library };
  // The trials that may run. For the rest it goes by stored verdicts.
  enum class Trials : uint8_t { None, OfOwnKernels, All };

  Form form = Form::Fastest;
  Precision precision = Precision::Exact;
  Trials trials = Trials::None;
  Extents extents = Extents::Fixed;
  std::shared_ptr<DeviceBudget> budget;  // may be null

  bool has_room(Device device, int64_t bytes) const;

  // The key of a verdict on these steps.
  std::string question(std::string_view topic, const Tape& tape, const std::vector<Step>& steps, Device device) const;
};

Tuning::Form form_from_environment();

// Returns the trial's verdict, or -1 if it threw, as for a lack of memory.
int attempt_trial(Device device, c10::function_ref<int()> trial);

}  // namespace respool
