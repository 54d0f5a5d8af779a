#include <algorithm>

#include "base/add_once.h"
#include "kernels/cuda/cluster.h"
#include "kernels/stages.h"
#include "plan/fusion.h"

namespace respool {
namespace {

constexpr size_t kMaxStages = 10;

// The threads of a row must suit all stages, so each has one element a row, or about as many as the reductions.
bool is_balanced(const Kernel& staged, const Tape& tape) {
  int64_t longest = 0;
  size_t nodes = 0;
  for (const Kernel& stage : staged.stages) {
    longest = std::max(longest, stage.reduction.length);
    nodes += stage.nodes.size();
  }
  const auto fits = [&](const Kernel& stage) {
    const int64_t length = stage.numel() / staged.numel();
    return length == 1 ||
           (length * 4 >= longest && length <= longest * 2 && walks_rows_well(stage, staged.sizes.size(), tape));
  };
  return staged.stages.size() <= kMaxStages && nodes <= 2 * kMaxNodes &&
         (longest <= kLongestSharedRow || cluster_size(staged, tape.buffers) > 1) &&
         std::all_of(staged.stages.begin(), staged.stages.end(), fits);
}

class Joiner {
 public:
  Joiner(const Tape& tape, std::vector<Step> steps) : tape_(tape), unread_(std::move(steps)) {
    std::reverse(unread_.begin(), unread_.end());
  }

  std::vector<Step> run() {
    for (int s = 0; has_step(s); ++s) {
      if (!steps_[s].kernel || !steps_[s].kernel->reduction) continue;
      grow(s);
      s = std::max(s - static_cast<int>(kMaxStages), 0) - 1;  // later steps may have moved up to here
    }
    return std::move(steps_);
  }

 private:
  // Steps are read only as far as they are looked at, so that erasing one moves few others.
  bool has_step(int index) {
    for (; index >= std::ssize(steps_) && !unread_.empty(); unread_.pop_back()) {
      steps_.push_back(std::move(unread_.back()));
    }
    return index < std::ssize(steps_);
  }

  void grow(int at) {
    at_ = at;
    steps_[at_].kernel = as_staged(std::move(*steps_[at_].kernel));
    for (int other = at_ - 1; other >= 0 && at_ - other < kReach; --other) {
      if (feeds(other, at_) && can_cross(other, at_)) take(other);
    }
    for (int other = at_ + 1; other - at_ < kReach && has_step(other); ++other) {
      if (!feeds(at_, other)) continue;
      const bool rises = can_cross(other, at_);
      if ((!rises && !can_cross(at_, other)) || !take(other)) continue;
      --other;
      if (rises) continue;
      steps_.insert(steps_.begin() + other + 1, Step(steps_[at_]));
      steps_.erase(steps_.begin() + at_);
      at_ = other;
    }
  }

  bool feeds(int from, int to) const {
    return steps_[from].kernel && steps_[to].kernel && intersect(steps_[from].writes(tape_), steps_[to].reads(tape_));
  }

  bool can_cross(int moving, int to) const {
    return std::all_of(steps_.begin() + std::min(moving, to) + 1, steps_.begin() + std::max(moving, to),
                       [&](const Step& between) { return commutes(tape_, steps_[moving], between); });
  }

  // Makes a stage of another step, and erases that.
  bool take(int other) {
    const Kernel& stage = *steps_[other].kernel;
    if (!stage.stages.empty()) return false;
    std::optional<Kernel> joined = with_stage(*steps_[at_].kernel, stage, other < at_);
    if (!joined || !is_balanced(*joined, tape_)) return false;
    steps_[at_].kernel = std::move(joined);
    steps_.erase(steps_.begin() + other);
    if (other < at_) --at_;
    return true;
  }

  const Tape& tape_;
  std::vector<Step> unread_;  // last first
  std::vector<Step> steps_;
  int at_ = 0;
};

void find_locals(const Tape& tape, std::vector<Step>& steps) {
  std::vector<const Step*> user(tape.buffers.size());
  std::vector<bool> shared(tape.buffers.size());
  for (const Step& step : steps) {
    for (BufferId b : step.touches(tape)) {
      if (user[b] && user[b] != &step) shared[b] = true;
      user[b] = &step;
    }
  }
  for (Step& step : steps) {
    if (!step.kernel || step.kernel->stages.empty()) continue;
    for (BufferId b : step.kernel->writes()) {
      if (!shared[b] && !tape.buffers[b].outlives_call()) add_once(step.kernel->locals, b);
    }
  }
}

}  // namespace

void join_rows(const Tape& tape, std::vector<Step>& steps) {
  steps = Joiner(tape, std::move(steps)).run();
  find_locals(tape, steps);
}

}  // namespace respool
