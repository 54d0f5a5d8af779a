#include <algorithm>
#include <functional>
#include <queue>

#include "plan/clocks.h"
#include "plan/passes.h"

namespace respool {
namespace {

// A temporary whose last user has been issued.
struct Finished {
  int user;  // the step that it waits for
  BufferId buffer;
  bool operator>(const Finished& other) const { return user > other.user; }
};

using FinishedQueue = std::priority_queue<Finished, std::vector<Finished>, std::greater<>>;

}  // namespace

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

  const int streams = streams_used(slots);
  Clocks clocks(streams);
  // By the stream that owns the buffer, and the stream of the user. A stream may never wait for another, so these grow
  // long.
  std::vector<std::vector<FinishedQueue>> waiting(streams, std::vector<FinishedQueue>(streams));
  std::vector<size_t> passed(tape.buffers.size());  // how many of a buffer's users
  const auto release_or_queue = [&](BufferId b, ScheduledStep& slot) {
    const int owner = slots[users[b].front()].stream;
    for (; passed[b] < users[b].size(); ++passed[b]) {
      const int user = users[b][passed[b]];
      if (!clocks.has_passed(owner, user, slots[user].stream))
        return waiting[owner][slots[user].stream].push({user, b});
    }
    slot.releases.push_back(b);
  };

  for (int s = 0; s < std::ssize(steps); ++s) {
    ScheduledStep& slot = slots[s];
    if (steps[s].on_host) clocks.barrier(s - 1);
    for (int step : slot.waits) clocks.wait(slot.stream, step);
    for (int owner = 0; owner < streams; ++owner) {
      for (int stream = 0; stream < streams; ++stream) {
        FinishedQueue& queue = waiting[owner][stream];
        while (!queue.empty() && clocks.has_passed(owner, queue.top().user, stream)) {
          const BufferId b = queue.top().buffer;
          queue.pop();
          release_or_queue(b, slot);
        }
      }
    }
    if (s > 0) {
      for (BufferId b : last_used_by[s - 1]) release_or_queue(b, slot);
    }
    std::ranges::sort(slot.releases, {}, [&](BufferId b) { return std::pair(users[b].back(), b); });
    clocks.issue(slot.stream, s);
    if (steps[s].on_host) clocks.barrier(s);
  }
}

}  // namespace respool
