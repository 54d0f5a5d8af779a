#include <numeric>

#include "kernels/space.h"
#include "plan/passes.h"

namespace respool {

void overwrite_dead_inputs(Tape& tape, std::vector<Step>& steps) {
  std::vector<int> first_use(tape.buffers.size(), -1);
  std::vector<int> last_use(tape.buffers.size(), -1);
  for (int s = 0; s < std::ssize(steps); ++s) {
    for (BufferId b : steps[s].touches(tape)) {
      if (first_use[b] < 0) first_use[b] = s;
      last_use[b] = s;
    }
  }

  std::vector<BufferId> home(tape.buffers.size());
  std::iota(home.begin(), home.end(), 0);
  for (int s = 0; s < std::ssize(steps); ++s) {
    if (!steps[s].kernel) {
      for (View& arg : tape.ops[steps[s].op].args) arg.buffer = home[arg.buffer];
      continue;
    }
    Kernel& kernel = *steps[s].kernel;
    kernel.for_each_access([&](Access& access) { access.buffer = home[access.buffer]; });
    if (kernel.reduction || kernel.attention || !kernel.stages.empty()) continue;
    for (const BufferId result : kernel.writes()) {
      if (first_use[result] != s || tape.buffers[result].outlives_call() || home[result] != result) continue;
      for (const BufferId input : kernel.reads()) {
        if (input == result || last_use[input] != s || tape.buffers[input] != tape.buffers[result]) continue;
        Kernel in_place = kernel;
        in_place.for_each_access([&](Access& access) {
          if (access.buffer == result) access.buffer = input;
        });
        if (!is_race_free(in_place)) continue;
        kernel = std::move(in_place);
        home[result] = input;
        last_use[input] = last_use[result];
        break;
      }
    }
  }
}

}  // namespace respool
