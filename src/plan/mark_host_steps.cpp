#include "plan/passes.h"

namespace respool {

void mark_host_steps(const Tape& tape, std::vector<Step>& steps) {
  std::vector<bool> used(tape.buffers.size());
  for (const Step& step : steps) {
    for (BufferId b : step.reads(tape)) used[b] = true;
  }
  for (Step& step : steps) {
    const Traits traits = step.kernel ? Traits{} : tape.ops[step.op].traits;
    step.on_host = traits.random || (traits.host_read && !traits.foreign) || traits.syncs;
    bool on_cuda = false;
    for (BufferId b : step.touches(tape)) {
      const Buffer& buffer = tape.buffers[b];
      on_cuda |= buffer.device.is_cuda();
      // A pointwise op takes a CPU scalar by value, which a graph may keep if it never changes.
      const bool by_value = traits.pointwise && buffer.kind == Buffer::Kind::Constant;
      step.on_host |= !buffer.device.is_cuda() && (used[b] || buffer.outlives_call()) && !by_value;
    }
    step.on_host |= !on_cuda;
  }
}

}  // namespace respool
