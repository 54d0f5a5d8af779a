#pragma once

#include "dispatch/eligibility.h"
#include "engine/lower/alternative.h"
#include "kernels/attention.h"

namespace respool {

// For the op of one of CUDA's fused attention back ends, in 16 bits and without dropout.
std::optional<AttentionOperands> as_attention(const Tape& tape, const Op& op);

// respool's kernels, and then torch's other back ends. They may still refuse the operands.
std::vector<Alternative> attention_alternatives(const Tape& tape, const Op& op, const AttentionOperands& operands);

// Runs those beside the op, on the current stream and on memory of its own. The tape must outlive it.
class AttentionTrial {
 public:
  AttentionTrial(const Tape& tape, const Op& op, AttentionOperands operands, Precision precision);

  static int64_t bytes_for(const Tape& tape, const Op& op);

  bool is_met_by(const Launcher& candidate);
  void launch(const Launcher& launcher) { launcher(frame_); }

 private:
  at::Tensor result_of(const Launcher& launcher);
  at::Tensor first_head_in_float64();

  AttentionOperands operands_;
  Frame frame_;
  at::Tensor expected_;
  at::Tensor in_float64_;  // under `strict`
};

}  // namespace respool
