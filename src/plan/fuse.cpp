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

std::vector<Step> join(const Tape& tape, const Lowerings& lowerings) {
  std::vector<Step> steps = inline_producers(tape, lowerings);
  remove_dead_stores(tape, steps);
  merge_kernels(tape, steps);
  remove_dead_stores(tape, steps);
  return steps;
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

std::vector<Step> fuse(const Tape& tape, Lowerings lowerings) {
  // A first round finds the ops that join nothing. Those go back to ATen, which needs no compiling.
  std::vector<bool> gains(tape.ops.size());
  for (const Step& step : join(tape, lowerings)) {
    if (!step.kernel) continue;
    const std::vector<int>& ops = step.kernel->ops;
    if (ops.size() == 1 && (lowerings[ops[0]].size() > 1 || !beats_aten_alone(tape, *step.kernel))) continue;
    for (int op : ops) gains[op] = true;
  }
  for (size_t op = 0; op < gains.size(); ++op) {
    if (!gains[op]) lowerings[op].clear();
  }
  return join(tape, lowerings);
}

}  // namespace respool
