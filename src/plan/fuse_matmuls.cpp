#include <algorithm>
#include <utility>

#include "plan/fusion.h"
#include "plan/matmul_fusion.h"
#include "plan/passes.h"

namespace respool {
namespace {

// Joins steps in place. A slot whose step has joined another is left empty.
class MatmulJoiner {
 public:
  MatmulJoiner(const Tape& tape, const std::vector<Step>& steps, const Lowerings& lowerings,
               std::vector<std::optional<Kernel>> matmuls)
      : tape_(tape), users_(tape.buffers.size()), is_written_(tape.buffers.size()), home_(steps.size()) {
    for (int s = 0; s < std::ssize(steps); ++s) {
      slots_.push_back({matmuls[s] ? Step{steps[s].op, std::move(matmuls[s])} : steps[s], {s}});
      // An op that had nothing to fuse with may have a matmul.
      if (const std::vector<Kernel>& lowered = lowerings[steps[s].op]; !steps[s].kernel && lowered.size() == 1)
        slots_.back().step.kernel.emplace(lowered[0]).ops = {steps[s].op};
      home_[s] = s;
      for (BufferId b : steps[s].touches(tape)) {
        if (users_[b].empty() || users_[b].back() != s) users_[b].push_back(s);
      }
      for (BufferId b : steps[s].writes(tape)) is_written_[b] = true;
    }
  }

  void join(bool saves_memory) {
    std::vector<int> matmuls;  // as they were numbered at first
    for (int s = 0; s < std::ssize(slots_); ++s) {
      if (is_matmul(s)) matmuls.push_back(s);
    }
    for (const int s : matmuls) take_unpacking(s);
    for (const int s : matmuls) take_epilogue(s, saves_memory);
    for (size_t i = 0; i < matmuls.size() && !saves_memory; ++i) {
      for (size_t j = i + 1; j < matmuls.size() && matmuls[j] - matmuls[i] <= kReach; ++j)
        take_sibling(home_[matmuls[i]], home_[matmuls[j]]);
    }
  }

  // A matmul that the tuner turns down goes back to the steps that it was made of.
  std::vector<Step> finish(const std::vector<Step>& steps, Tuner& tuner, bool saves_memory) {
    std::vector<MatmulOffer> offers;
    for (int s = 0; s < std::ssize(slots_); ++s) {
      if (!is_matmul(s)) continue;
      MatmulOffer& offer = offers.emplace_back(MatmulOffer{kernel_at(s), {}});
      for (const int member : slots_[s].members) offer.replaced.push_back(steps[member]);
      offer.kernel.matmul.reads_early =
          !saves_memory && std::ranges::none_of(offer.kernel.weights, [&](const Kernel& weight) {
            return std::ranges::any_of(weight.reads(), [&](BufferId b) { return is_written_[b]; });
          });
    }
    tuner.choose(tape_, offers);
    if (std::ranges::none_of(offers, [](const MatmulOffer& offer) { return !!offer.kernel.matmul.tiling; }))
      return steps;
    std::vector<Step> joined;
    auto offer = offers.begin();
    for (int s = 0; s < std::ssize(slots_); ++s) {
      if (!is_matmul(s)) {
        if (!is_empty(s)) joined.push_back(steps[s]);
      } else if (MatmulOffer& taken = *offer++; taken.kernel.matmul.tiling) {
        joined.push_back({slots_[s].step.op, std::move(taken.kernel)});
      } else {
        joined.insert(joined.end(), taken.replaced.begin(), taken.replaced.end());
      }
    }
    return joined;
  }

 private:
  struct Slot {
    Step step;
    std::vector<int> members;  // in order
    bool has_epilogue = false;
  };

  bool is_empty(int slot) const { return slots_[slot].members.empty(); }
  bool is_matmul(int slot) const { return !is_empty(slot) && slots_[slot].step.kernel && kernel_at(slot).matmul; }
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
  const Kernel& kernel_at(int slot) const { return *slots_[slot].step.kernel; }

  // The generated code has 32-bit indices.
  bool is_pointwise(int slot) const {
    const Step& step = slots_[slot].step;
    return step.kernel && !step.kernel->reduction && step.kernel->stages.empty() &&
           std::ranges::all_of(step.touches(tape_), [&](BufferId b) { return tape_.buffers[b].bytes <= INT32_MAX; });
  }

  bool can_move(int from, int to, const std::vector<int>& others) const {
    for (int s = std::min(from, to) + 1; s < std::max(from, to); ++s) {
      if (!is_empty(s) && std::ranges::count(others, s) == 0 && !commutes(tape_, slots_[from].step, slots_[s].step))
        return false;
    }
    return true;
  }

  // Puts the kernel in the first of the slots to which all can move, and empties the others. Returns that one.
  std::optional<int> merge(std::vector<int> slots, std::optional<Kernel> kernel) {
    const int op = slots_[slots[0]].step.op;
    std::ranges::sort(slots);
    if (!kernel || slots.back() - slots.front() > 2 * kReach) return {};
    const auto place = std::ranges::find_if(
        slots, [&](int to) { return std::ranges::all_of(slots, [&](int from) { return can_move(from, to, slots); }); });
    if (place == slots.end()) return {};
    std::vector<int> members;
    for (const int slot : slots) {
      for (const int member : std::exchange(slots_[slot].members, {})) members.push_back(member);
    }
    for (const int member : members) home_[member] = *place;
    slots_[*place] = {{op, std::move(kernel)}, std::move(members)};
    return *place;
  }

  void take_unpacking(int matmul) {
    const Kernel& kernel = kernel_at(matmul);
    const BufferId weight = kernel.weights[0].nodes[0].access.buffer;
    const std::vector<int>& users = users_[weight];
    if (tape_.buffers[weight].outlives_call() || users.size() != 2 || !is_pointwise(home_[users[0]]) ||
        std::ranges::count(kernel.reads(), weight) > 1 || intersect(kernel_at(users[0]).reads(), {weight})) {
      return;
    }
    merge({matmul, users[0]}, with_unpacking(kernel, kernel_at(users[0])));
  }

  // The slot of the matmul that makes a buffer, if that has no epilogue and `consumer` is the next step to use it.
  std::optional<int> bare_matmul_of(BufferId buffer, int consumer) const {
    const std::vector<int>& users = users_[buffer];
    if (users.size() < 2 || users[1] != consumer) return {};
    const int slot = home_[users[0]];
    if (!is_matmul(slot) || slots_[slot].has_epilogue || kernel_at(slot).writes()[0] != buffer) return {};
    return slot;
  }

  void take_epilogue(int matmul, bool saves_memory) {
    const int slot = home_[matmul];
    if (slots_[slot].has_epilogue) return;
    const std::vector<int>& users = users_[kernel_at(slot).writes()[0]];
    if (users.size() < 2 || !is_pointwise(home_[users[1]])) return;
    const int consumer = users[1];
    for (const BufferId other : saves_memory ? std::vector<BufferId>() : kernel_at(consumer).reads()) {
      const std::optional<int> second = bare_matmul_of(other, consumer);
      if (second && second != slot && take_consumer({slot, *second}, consumer)) return;
    }
    take_consumer({slot}, consumer);
  }

  bool take_consumer(std::vector<int> slots, int consumer) {
    std::vector<const Kernel*> matmuls;
    std::vector<bool> is_kept;
    for (const int slot : slots) {
      matmuls.push_back(&kernel_at(slot));
      const BufferId result = kernel_at(slot).writes()[0];
      if (!intersect(kernel_at(consumer).reads(), {result})) return false;
      is_kept.push_back(tape_.buffers[result].outlives_call() || users_[result].size() > 2);
    }
    if (slots.size() > 1 && !commutes(tape_, slots_[slots[0]].step, slots_[slots[1]].step)) return false;
    slots.push_back(consumer);
    const std::optional<int> place = merge(std::move(slots), with_epilogue(matmuls, kernel_at(consumer), is_kept));
    if (place) slots_[*place].has_epilogue = true;
    return place.has_value();
  }

  void take_sibling(int slot, int other) {
    if (slot != other && kernel_at(slot).matmul.input == kernel_at(other).matmul.input &&
        commutes(tape_, slots_[slot].step, slots_[other].step)) {
      merge({slot, other}, with_sibling(kernel_at(slot), kernel_at(other)));
    }
  }

  const Tape& tape_;
  std::vector<std::vector<int>> users_;  // by buffer: the steps, as they were numbered at first
  std::vector<bool> is_written_;
  std::vector<int> home_;  // by step: its slot
  std::vector<Slot> slots_;
};

}  // namespace

void fuse_matmuls(const Tape& tape, std::vector<Step>& steps, const Lowerings& lowerings, Tuner& tuner,
                  bool saves_memory) {
  std::vector<std::optional<Kernel>> matmuls = tuner.lower(tape, steps);
  if (std::ranges::none_of(matmuls, [](const std::optional<Kernel>& matmul) { return matmul.has_value(); })) return;
  MatmulJoiner joiner(tape, steps, lowerings, std::move(matmuls));
  joiner.join(saves_memory);
  steps = joiner.finish(steps, tuner, saves_memory);
}

}  // namespace respool
