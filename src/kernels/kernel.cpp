#include "kernels/kernel.h"

#include <algorithm>

namespace respool {

int Kernel::add(const Node& node) {
  const auto found = std::find(nodes.begin(), nodes.end(), node);
  if (found != nodes.end()) return static_cast<int>(found - nodes.begin());
  nodes.push_back(node);
  return static_cast<int>(nodes.size()) - 1;
}

void Kernel::add_ops(const std::vector<int>& more) {
  ops.insert(ops.end(), more.begin(), more.end());
  std::sort(ops.begin(), ops.end());
  ops.erase(std::unique(ops.begin(), ops.end()), ops.end());
}

size_t Kernel::outer_rank() const {
  size_t rank = sizes.size();
  for (int64_t covered = 1; covered < reduction.length;) covered *= sizes[--rank];
  return rank;
}

std::vector<Access> Kernel::loads() const {
  std::vector<Access> accesses;
  for (const Node& node : nodes) {
    if (node.code == Opcode::Load) accesses.push_back(node.access);
  }
  return accesses;
}

std::vector<Touch> Kernel::touches() const {
  std::vector<Touch> all;
  all.reserve(stores.size() + nodes.size());
  for (const Store& store : stores) all.push_back({store.access, true});
  for (Access& load : loads()) all.push_back({std::move(load), false});
  return all;
}

std::vector<BufferId> Kernel::reads() const {
  std::vector<BufferId> buffers;
  for (const Node& node : nodes) {
    if (node.code == Opcode::Load) buffers.push_back(node.access.buffer);
  }
  if (matmul) buffers.push_back(matmul.input.buffer);
  for (const std::vector<Kernel>* parts : {&weights, &stages}) {
    for (const Kernel& part : *parts) {
      for (BufferId buffer : part.reads()) buffers.push_back(buffer);
    }
  }
  return buffers;
}

std::vector<BufferId> Kernel::writes() const {
  std::vector<BufferId> buffers;
  buffers.reserve(stores.size());
  for (const Store& store : stores) buffers.push_back(store.access.buffer);
  for (const Kernel& stage : stages) {
    for (BufferId buffer : stage.writes()) buffers.push_back(buffer);
  }
  return buffers;
}

void prune(Kernel& kernel) {
  std::vector<Node> old = std::move(kernel.nodes);
  kernel.nodes.clear();
  std::vector<bool> needed(old.size());
  for (const Store& store : kernel.stores) needed[store.node] = true;
  for (size_t i = old.size(); i-- > 0;) {
    for (int operand : old[i].in) {
      if (needed[i] && operand >= 0) needed[operand] = true;
    }
  }
  std::vector<int> moved(old.size(), -1);
  for (size_t i = 0; i < old.size(); ++i) {
    if (!needed[i]) continue;
    for (int& operand : old[i].in) {
      if (operand >= 0) operand = moved[operand];
    }
    moved[i] = kernel.add(old[i]);
  }
  for (Store& store : kernel.stores) store.node = moved[store.node];
}

}  // namespace respool
