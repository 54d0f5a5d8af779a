#pragma once

#include <optional>

#include "engine/program.h"

namespace respool {

// A run that is undone again, of which the results and the state that it left are kept for comparison.
class Rehearsal {
 public:
  Rehearsal(const Program& program, std::span<const Input> inputs, c10::function_ref<Outcome(Frame&)> run);

  const Outcome& outcome() const { return outcome_; }

  // Holds the outputs, and no scratch.
  Frame& frame() { return frame_; }

  // Frees the outputs on the device, which leaves only `is_repeated_by` and `time` to use.
  void move_outputs_to_host();

  // True if buffers and generators are now as the run left them.
  bool left_current_state() const { return after_ && after_->is_current(); }

  // Runs again in another way, and undoes that too. Needs the outputs on the host. True if the outputs and the state
  // have the same bits.
  bool is_repeated_by(c10::function_ref<Outcome(Frame&)> run);

  // The shortest time of a few more runs, until the device is done, in microseconds.
  double time(c10::function_ref<Outcome(Frame&)> run) const;

 private:
  const Program& program_;
  Frame frame_;
  Checkpoint before_;
  std::optional<Checkpoint> after_;
  Outcome outcome_;
  std::vector<std::pair<const View*, at::Tensor>> outputs_;  // on the host
};

}  // namespace respool
