#include "engine/replay/retuning.h"

#include <algorithm>

#include "engine/aten/aten_call.h"
#include "engine/aten/tensors.h"
#include "engine/lower/tolerance.h"
#include "engine/replay/dry_run.h"

namespace respool {

std::optional<Retuning> next_tuning(const TrialTuner& tuner, Precision wanted, TuningTime time) {
  // Tuning holds a decoder up for half a second, and then saves it half a millisecond a token.
  // cuBLASLt's other algorithms gain a few parts in a hundred, and the trial of each takes twenty launches.
  constexpr int64_t kReplaysThatRepayOwnKernels = 1024;
  constexpr int64_t kReplaysThatRepayAll = 8192;
  using enum Tuning::Trials;
  const bool at_once = time == TuningTime::AtOnce;
  Tuning tuning = tuner.tuning();
  const bool is_at_precision = std::exchange(tuning.precision, wanted) == wanted;
  if (!is_at_precision || (at_once && tuning.trials != All)) {
    tuning.trials = at_once ? All : None;
    return Retuning{tuning, 0};
  }
  tuning.trials = tuner.missed();
  if (time != TuningTime::WhenRepaid || tuning.trials == None) return {};
  return Retuning{tuning, tuning.trials == All ? kReplaysThatRepayAll : kReplaysThatRepayOwnKernels};
}

bool differ_in_kernels(const Program& a, const Program& b) {
  const auto algorithm_in = [](const Plan& plan) {
    return [&plan](const Step& step) { return algorithm_name(plan.tape.ops[step.op]); };
  };
  return !std::ranges::equal(a.plan().steps, b.plan().steps, {}, algorithm_in(a.plan()), algorithm_in(b.plan())) ||
         !std::ranges::equal(a.kernels(), b.kernels(), {}, &ReadyKernel::code, &ReadyKernel::code);
}

bool can_replace(const Program& verified, const Program& other, std::span<const Input> inputs, Precision precision) {
  DryRun reference(verified, inputs);
  if (!reference.run().done()) return false;
  reference.move_results_to_host();
  const auto is_bf16 = [](const Op& op) { return !op.results.empty() && op.results[0].dtype == DType::BF16; };
  const DType coarsest = std::ranges::any_of(verified.plan().tape.ops, is_bf16) ? DType::BF16 : DType::F16;
  return reference.is_matched_by(other, [&](const at::Tensor& expected, const at::Tensor& actual) {
    return precision == Precision::Exact ? same_bits(actual, expected) : is_near(actual, expected, coarsest);
  });
}

}  // namespace respool
