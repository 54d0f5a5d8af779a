#include <algorithm>

#include "base/add_once.h"
#include "kernels/space.h"
#include "plan/passes.h"

namespace respool {
namespace {

bool is_plain_kernel(const Step& step) { return step.kernel && !step.kernel->reduction && step.kernel->stages.empty(); }

// True if another access that has an element for each index is dense along the same dimension.
bool is_dense_like_another(const Kernel& kernel, const Access& load) {
  const auto dense = std::ranges::find(load.strides, 1) - load.strides.begin();
  return dense < std::ssize(load.strides) && std::ranges::any_of(kernel.touches(), [&](const Touch& touch) {
           const Access& other = touch.access;
           return other.buffer != load.buffer && other.strides[dense] == 1 &&
                  bytes_touched(kernel.sizes, other) == kernel.numel() * size_of(other.dtype);
         });
}

class CopyMerger {
 public:
  CopyMerger(const Tape& tape, std::vector<Step>& steps)
      : tape_(tape), steps_(steps), readers_(tape.buffers.size()), stores_(tape.buffers.size()) {
    for (int s = 0; s < std::ssize(steps); ++s) {
      for (const BufferId buffer : steps[s].reads(tape)) add_once(readers_[buffer], s);
      for (const BufferId buffer : steps[s].writes(tape)) ++stores_[buffer];
    }
  }

  void merge_stores_of(int step) {
    Kernel& kernel = kernel_of(step);
    for (size_t copy = kernel.stores.size(); copy-- > 0;) {
      const auto takes_over = [&](const Store& kept) { return redirect(step, kernel.stores[copy], kept); };
      if (!std::ranges::any_of(kernel.stores, takes_over)) continue;
      kernel.stores.erase(kernel.stores.begin() + static_cast<std::ptrdiff_t>(copy));
      simplify(kernel);
    }
  }

 private:
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
  Kernel& kernel_of(int step) { return *steps_[step].kernel; }

  bool is_written_once(BufferId buffer) const {
    return stores_[buffer] == 1 && tape_.buffers[buffer].kind == Buffer::Kind::Temporary;
  }

  bool redirect(int step, const Store& copy, const Store& kept) {
    const BufferId from = copy.access.buffer;
    const BufferId to = kept.access.buffer;
    if (from == to || copy.node != kept.node || !is_written_once(from) || !is_written_once(to) ||
        tape_.buffers[from].escapes) {
      return false;
    }
    std::vector<Kernel> changed;
    for (const int reader : readers_[from]) {
      if (reader <= step || !is_plain_kernel(steps_[reader])) return false;
      Kernel& kernel = changed.emplace_back(kernel_of(reader));
      for (Node& node : kernel.nodes) {
        if (node.code != Opcode::Load || node.access.buffer != from) continue;
        const std::optional<IndexMap> map = locate(kernel, node.access, kernel_of(step).sizes, copy.access);
        if (!map) return false;
        node.access = map->apply(kept.access);
        if (!is_dense_like_another(kernel, node.access)) return false;
      }
    }
    for (size_t i = 0; i < changed.size(); ++i) {
      prune(changed[i]);
      simplify(changed[i]);
      kernel_of(readers_[from][i]) = std::move(changed[i]);
      add_once(readers_[to], readers_[from][i]);
    }
    return true;
  }

  const Tape& tape_;
  std::vector<Step>& steps_;
  std::vector<std::vector<int>> readers_;  // by buffer
  std::vector<int> stores_;
};

}  // namespace

void merge_copies(const Tape& tape, std::vector<Step>& steps) {
  CopyMerger merger(tape, steps);
  for (int s = 0; s < std::ssize(steps); ++s) {
    if (is_plain_kernel(steps[s]) && tape.buffers[steps[s].writes(tape)[0]].device.is_cuda()) merger.merge_stores_of(s);
  }
}

}  // namespace respool
