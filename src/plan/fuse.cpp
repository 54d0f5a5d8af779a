#include <algorithm>

#include "kernels/space.h"
#include "plan/fusion.h"
#include "plan/passes.h"

namespace respool {
namespace {

void remove_dead_stores(const Tape& tape, std::vector<Step>& steps) {
  std::vector<bool> live(tape.buffers.size());
  for (size_t b = 0; b < live.size(); ++b) live[b] = tape.buffers[b].outlives_call();
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    if (auto& kernel = step->kernel) {
      std::erase_if(kernel->stores, [&](const Store& store) { return !live[store.access.buffer]; });
      prune(*kernel);
      simplify(*kernel);
      for (const Store& store : kernel->stores) {
        const Buffer& buffer = tape.buffers[store.access.buffer];
        const bool replaces_all = bytes_touched(kernel->sizes, store.access) == buffer.bytes;
        if (replaces_all && !buffer.is_external()) live[store.access.buffer] = false;
      }
    }
    for (BufferId buffer : step->reads(tape)) live[buffer] = true;
  }
  std::erase_if(steps, [](const Step& step) { return step.kernel && step.kernel->stores.empty(); });
}

// On CUDA, ATen uses wide accesses only where all operands are dense and of one type.
bool beats_aten_alone(const Tape& tape, const Kernel& kernel) {
  const Access& result = kernel.stores[0].access;
  if (!tape.buffers[result.buffer].device.is_cuda()) return false;
  const std::vector<Access> loads = kernel.loads();
  return std::any_of(loads.begin(), loads.end(),
                     [&](const Access& load) { return load.dtype != result.dtype || load.strides != result.strides; });
}

}  // namespace

bool intersect(const std::vector<BufferId>& a, const std::vector<BufferId>& b) {
  return std::find_first_of(a.begin(), a.end(), b.begin(), b.end()) != a.end();
}

bool commutes(const Tape& tape, const Step& kernel, const Step& other) {
  const std::vector<BufferId> writes = kernel.writes(tape);
  if (intersect(writes, other.touches(tape)) || intersect(kernel.reads(tape), other.writes(tape))) {
    return other.kernel && are_independent(*kernel.kernel, *other.kernel);
  }
  if (other.kernel) return true;
  // If the other step ends the replay, the caller must find the state that eager would have left.
  const Traits& traits = tape.ops[other.op].traits;
  return !(traits.host_read || traits.may_raise) ||
         std::none_of(writes.begin(), writes.end(), [&](BufferId b) { return tape.buffers[b].is_external(); });
}

bool is_small(const Kernel& kernel, Device device) { return kernel.numel() <= (device.is_cuda() ? 1 << 19 : 1 << 9); }

bool walks_rows_well(const Kernel& kernel, size_t first, const Tape& tape) {
  return first == kernel.sizes.size() || is_dense_from(kernel, first) ||
         is_small(kernel, tape.buffers[kernel.stores[0].access.buffer].device);
}

std::vector<int> append_nodes(Kernel& kernel, const std::vector<Node>& nodes,
                              const std::function<int(const Node&)>& load) {
  std::vector<int> moved;
  moved.reserve(nodes.size());
  for (Node node : nodes) {
    for (int& operand : node.in) {
      if (operand >= 0) operand = moved[operand];
    }
    moved.push_back(node.code == Opcode::Load ? load(node) : kernel.add(node));
  }
  return moved;
}

std::vector<Step> join_kernels(const Tape& tape, const Lowerings& lowerings) {
  std::vector<Step> steps = inline_producers(tape, lowerings);
  remove_dead_stores(tape, steps);
  merge_kernels(tape, steps);
  remove_dead_stores(tape, steps);
  join_rows(tape, steps);
  return steps;
}

std::vector<Step> fuse(const Tape& tape, Lowerings lowerings) {
  // A first round finds the ops that join nothing. Those go back to ATen, which needs no compiling.
  std::vector<bool> gains(tape.ops.size());
  for (const Step& step : join_kernels(tape, lowerings)) {
    if (!step.kernel) continue;
    const std::vector<int>& ops = step.kernel->ops;
    if (ops.size() == 1 && (lowerings[ops[0]].size() > 1 || !beats_aten_alone(tape, *step.kernel))) continue;
    for (int op : ops) gains[op] = true;
  }
  for (size_t op = 0; op < gains.size(); ++op) {
    if (!gains[op]) lowerings[op].clear();
  }
  return join_kernels(tape, lowerings);
}

}  // namespace respool
