#pragma once

#include <atomic>

#include "engine/weights/device_budget.h"
#include "plan/plan.h"

namespace respool {

// Decides which matmuls respool's kernels take: those that give ATen's bits in a trial and are faster. What it finds is
// stored with the other verdicts.
class TrialTuner final : public MatmulTuner {
 public:
  // RESPOOL_MATMULS can name one, which then takes all that it has the bits of.
  enum class Form : uint8_t { Fastest, Aten, Wgmma, Mma };
  static Form form_from_environment();

  // Unless it `may_try`, it goes by the stored verdicts alone. The budget may be null.
  TrialTuner(Form form, bool may_try, Extents extents, std::shared_ptr<DeviceBudget> budget)
      : form_(form), may_try_(may_try), extents_(extents), budget_(std::move(budget)) {}

  std::vector<std::optional<Kernel>> lower(const Tape& tape, const std::vector<Step>& steps) override;
  void choose(const Tape& tape, std::span<MatmulOffer> offers) override;

  // True if a verdict was missing, which a tuner that may try would find.
  bool has_left_untried() const { return has_left_untried_; }
  std::shared_ptr<TrialTuner> that_may_try() const {
    return std::make_shared<TrialTuner>(form_, true, extents_, budget_);
  }

 private:
  struct Question;
  std::vector<Kernel> candidates_for(const Tape& tape, const Kernel& kernel) const;
  std::vector<Question*> find_untried(const Tape& tape, std::span<Question> questions);
  bool has_room(Device device, int64_t bytes) const;
  void try_orders(const Tape& tape, const std::vector<Question*>& questions) const;
  int race(const Tape& tape, const Question& question) const;

  Form form_;
  bool may_try_;
  Extents extents_;
  std::shared_ptr<DeviceBudget> budget_;
  std::atomic<bool> has_left_untried_ = false;
};

}  // namespace respool
