#include <algorithm>

#include "plan/passes.h"

namespace respool {

void remove_dead_ops(Tape& tape) {
  std::vector<bool> live(tape.buffers.size());
  for (size_t b = 0; b < live.size(); ++b) live[b] = tape.buffers[b].outlives_call();

  std::vector<Op> kept;
  for (auto op = tape.ops.rbegin(); op != tape.ops.rend(); ++op) {
    const bool has_effect = op->traits.random || op->traits.host_read || op->traits.may_raise;
    const std::vector<BufferId> writes = op->writes();
    if (!has_effect && std::none_of(writes.begin(), writes.end(), [&](BufferId b) { return live[b]; })) continue;
    for (BufferId buffer : op->reads()) live[buffer] = true;
    kept.push_back(std::move(*op));
  }
  std::reverse(kept.begin(), kept.end());
  tape.ops = std::move(kept);
}

}  // namespace respool
