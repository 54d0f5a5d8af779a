#include <algorithm>

#include "plan/clocks.h"
#include "plan/passes.h"

namespace respool {

// Torch's allocator hands a freed block to the next allocation on the stream that it came from, with no event in
// between. So a block is released only once that stream has waited for all of its users.
void place_scratch(const Tape& tape, const std::vector<Step>& steps, Schedule& slots) {
  std::vector<std::vector<int>> users(tape.buffers.size());
  for (int s = 0; s < std::ssize(steps); ++s) {
    for (BufferId b : steps[s].touches(tape)) users[b].push_back(s);
  }
  std::vector<std::vector<BufferId>> last_used_by(steps.size());
  for (BufferId b = 0; b < std::ssize(users); ++b) {
    if (!users[b].empty() && !tape.buffers[b].outlives_call()) last_used_by[users[b].back()].push_back(b);
  }

  Clocks clocks(lanes_used(slots));
  std::vector<BufferId> finished;
  for (int s = 0; s < std::ssize(steps); ++s) {
    Slot& slot = slots[s];
    if (steps[s].on_host) clocks.barrier(s - 1);
    for (int step : slot.waits) clocks.wait(slot.lane, step);
    std::erase_if(finished, [&](BufferId b) {
      const int owner = slots[users[b].front()].lane;
      const auto passed = [&](int user) { return clocks.has_passed(owner, user, slots[user].lane); };
      if (!std::all_of(users[b].begin(), users[b].end(), passed)) return false;
      slot.releases.push_back(b);
      return true;
    });
    clocks.issue(slot.lane, s);
    if (steps[s].on_host) clocks.barrier(s);
    finished.insert(finished.end(), last_used_by[s].begin(), last_used_by[s].end());
  }
}

}  // namespace respool
