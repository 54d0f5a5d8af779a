#pragma once

#include <atomic>

#include "engine/replay/tuning.h"

namespace respool {

// Decides who takes a plan's matmuls and attention: whatever passes a trial at its precision and is fastest. What it
// finds is stored with the other verdicts.
class TrialTuner final : public Tuner {
 public:
  explicit TrialTuner(Tuning tuning) : tuning_(std::move(tuning)) {}

  std::vector<std::optional<Kernel>> lower(const Tape& tape, const std::vector<Step>& steps) override;
  void choose(const Tape& tape, std::span<MatmulOffer> offers) override;
  void choose_algorithms(Tape& tape, std::vector<Step>& steps) override;

  const Tuning& tuning() const { return tuning_; }
  // The fewest trials that would find a verdict that it has missed. None if it has missed none.
  Tuning::Trials missed() const { return missed_; }

 private:
  struct Question;
  std::vector<Kernel> candidates_for(const Tape& tape, const Kernel& kernel, bool one_of_each_order) const;
  bool may_try(Tuning::Trials needed);
  std::vector<Question*> find_untried(const Tape& tape, std::span<Question> questions);
  void try_orders(const Tape& tape, const std::vector<Question*>& questions) const;
  void choose_algorithm(Tape& tape, Step& step);

  Tuning tuning_;
  std::atomic<Tuning::Trials> missed_ = Tuning::Trials::None;
};

}  // namespace respool
