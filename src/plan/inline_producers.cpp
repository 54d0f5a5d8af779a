#include <algorithm>
#include <map>

#include "kernels/cuda/cluster.h"
#include "kernels/space.h"
#include "kernels/stages.h"
#include "plan/fusion.h"

namespace respool {
namespace {

constexpr size_t kMaxPieces = 6;  // that one result may be cut into
constexpr int kMaxReadersCut = 4;
constexpr size_t kMaxRepeatedNodes = 24;

// What becomes of the value that a lowered kernel writes.
struct Fate {
  int readers = 0;
  bool in_memory = false;  // ATen or the caller reads it, so it is stored whatever the kernels do
  bool reduced = false;
};

// By op, and by kernel of its lowering.
std::vector<std::vector<Fate>> fates_of(const Tape& tape, const Lowerings& lowerings) {
  std::vector<std::vector<Fate>> fates(tape.ops.size());
  std::vector<Fate> by_buffer(tape.buffers.size());
  for (size_t b = 0; b < by_buffer.size(); ++b) by_buffer[b].in_memory = tape.buffers[b].outlives_call();
  for (size_t op = tape.ops.size(); op-- > 0;) {
    if (lowerings[op].empty()) {
      for (BufferId b : tape.ops[op].reads()) by_buffer[b].in_memory = true;
    }
    fates[op].resize(lowerings[op].size());
    std::map<BufferId, int64_t> stored;
    for (size_t i = lowerings[op].size(); i-- > 0;) {
      const Kernel& kernel = lowerings[op][i];
      const Access& store = kernel.stores[0].access;
      const Buffer& buffer = tape.buffers[store.buffer];
      fates[op][i] = by_buffer[store.buffer];
      stored[store.buffer] += bytes_touched(kernel.sizes, store);
      if (stored[store.buffer] == buffer.bytes && !buffer.is_external()) by_buffer[store.buffer] = {};
      for (BufferId b : kernel.reads()) {
        ++by_buffer[b].readers;
        by_buffer[b].reduced |= static_cast<bool>(kernel.reduction);
      }
    }
  }
  return fates;
}

bool is_broadcast(const Kernel& kernel, const Access& load) {
  return bytes_touched(kernel.sizes, load) < kernel.numel() * size_of(load.dtype);
}

bool worth_inlining(const Kernel& producer, const Fate& fate, const Kernel& consumer, const Access& load,
                    Device device) {
  if (producer.nodes.size() + consumer.nodes.size() > kMaxNodes) return false;
  if (producer.ops.size() + consumer.ops.size() > kMaxOps) return false;
  const std::vector<Access> loads = producer.loads();
  const int64_t stored = bytes_touched(producer.sizes, producer.stores[0].access);
  int64_t loaded = 0;
  for (const Access& access : loads) loaded += bytes_touched(producer.sizes, access);
  const bool cheap = producer.nodes.size() <= kMaxRepeatedNodes &&
                     std::none_of(producer.nodes.begin(), producer.nodes.end(), [](const Node& node) {
                       return node.code == Opcode::Div || node.code == Opcode::Sqrt || node.code >= Opcode::Rsqrt;
                     });
  if (is_broadcast(consumer, load) && !is_small(consumer, device) && !(cheap && loads.size() <= 2)) return false;
  if (fate.in_memory) return cheap && loaded < stored;
  return fate.readers == 1 || (cheap && loaded * 4 <= stored * 5);
}

// A long row does not stay in the cache, so it must be dense in the order that it is reduced in. And a cluster, which
// is many times quicker than one block, reduces only what is in memory.
bool reduces_well(const Kernel& joined, const Kernel& alone, const Tape& tape) {
  if (joined.reduction.length <= kLongestSharedRow || joined.reduction.is_for_cpu())
    return walks_rows_well(joined, joined.outer_rank(), tape);
  const auto has_cluster = [&](const Kernel& kernel) { return cluster_size(as_staged(kernel), tape.buffers) > 1; };
  return is_dense_from(joined, joined.sizes.size() - 1) && (has_cluster(joined) || !has_cluster(alone));
}

class Inliner {
 public:
  Inliner(const Tape& tape, const Lowerings& lowerings)
      : tape_(tape), definitions_(tape.buffers.size()), last_write_(tape.buffers.size(), -1) {
    const std::vector<std::vector<Fate>> fates = fates_of(tape, lowerings);
    for (int op = 0; op < std::ssize(tape.ops); ++op) {
      const std::vector<Kernel>& kernels = lowerings[op];
      if (kernels.empty()) push({op, std::nullopt});
      for (size_t i = 0; i < kernels.size(); ++i) {
        const auto same_result = [&](const Kernel& other) { return other.writes() == kernels[i].writes(); };
        if (i == 0 || !same_result(kernels[i - 1]))
          pieces_ = std::count_if(kernels.begin(), kernels.end(), same_result);
        Kernel kernel = kernels[i];
        kernel.ops = {op};
        fate_ = fates[op][i];
        absorb(std::move(kernel), op);
      }
    }
  }

  std::vector<Step> take() { return std::move(steps_); }

 private:
  const Kernel& kernel_at(int step) const { return *steps_[step].kernel; }

  void push(Step step) {
    const int index = static_cast<int>(steps_.size());
    for (BufferId b : step.writes(tape_)) {
      last_write_[b] = index;
      std::erase_if(definitions_[b], [&](int earlier) {
        return !step.kernel || !disjoint(kernel_at(earlier).sizes, kernel_at(earlier).stores[0].access,
                                         step.kernel->sizes, step.kernel->stores[0].access);
      });
      if (definitions_[b].size() == kMaxPieces) definitions_[b].erase(definitions_[b].begin());
      if (step.kernel && !step.kernel->reduction) definitions_[b].push_back(index);
    }
    fates_.push_back(fate_);
    steps_.push_back(std::move(step));
  }

  // The kernels that wrote what a node loads, could be run again now, and are worth it.
  std::vector<int> producers(const Kernel& consumer, size_t node) const {
    if (consumer.nodes[node].code != Opcode::Load) return {};
    const Access& load = consumer.nodes[node].access;
    std::vector<int> found = definitions_[load.buffer];
    std::erase_if(found, [&](int step) {
      const std::vector<BufferId> reads = kernel_at(step).reads();
      return std::any_of(reads.begin(), reads.end(), [&](BufferId b) { return last_write_[b] >= step; }) ||
             !worth_inlining(kernel_at(step), fates_[step], consumer, load, tape_.buffers[load.buffer].device);
    });
    return found;
  }

  std::optional<Kernel> inlined(Kernel consumer, size_t node, const Kernel& producer) const {
    const Store& store = producer.stores[0];
    // Integers of one size are viewed as each other by a cast.
    Access written = store.access;
    const DType read_as = consumer.nodes[node].dtype;
    if (is_integer(read_as) && is_integer(written.dtype) && size_of(read_as) == size_of(written.dtype))
      written.dtype = read_as;
    const auto map = locate(consumer, consumer.nodes[node].access, producer.sizes, written);
    if (!map) return std::nullopt;
    Kernel result{consumer.sizes, {}, consumer.stores, consumer.ops, consumer.reduction};
    result.add_ops(producer.ops);
    int value = append_nodes(result, producer.nodes, [&](Node load) {
      load.access = map->apply(load.access);
      return result.add(load);
    })[store.node];
    if (read_as != store.access.dtype) value = result.add({Opcode::Cast, read_as, {value, -1, -1}, 0, {}});
    const std::vector<int> moved = append_nodes(result, consumer.nodes, [&](const Node& load) {
      return load == consumer.nodes[node] ? value : result.add(load);
    });
    for (Store& kept : result.stores) kept.node = moved[kept.node];
    prune(result);
    simplify(result);
    if (!is_race_free(result)) return std::nullopt;
    if (result.reduction && !reduces_well(result, consumer, tape_)) return std::nullopt;
    return result;
  }

  // Cuts a kernel that reads a concatenation until each piece reads from one part. Empty if that fails.
  std::vector<Kernel> cut(Kernel consumer, size_t node, const std::vector<int>& parts, int depth) const {
    for (int part : parts) {
      if (inlined(consumer, node, kernel_at(part))) return {consumer};
    }
    if (depth == 0) return {};
    const Access& load = consumer.nodes[node].access;
    for (int64_t boundary : kernel_at(parts[0]).stores[0].access.strides) {
      for (size_t d = 0; d < consumer.sizes.size(); ++d) {
        const int64_t inner = load.strides[d] > 0 && boundary % load.strides[d] == 0 ? boundary / load.strides[d] : 0;
        if (inner > 1 && inner < consumer.sizes[d] && consumer.sizes[d] % inner == 0) split(consumer, d, inner);
      }
    }
    for (int part : parts) {
      const int64_t distance = kernel_at(part).stores[0].access.offset - load.offset;
      for (size_t d = 0; d < consumer.outer_rank(); ++d) {
        const int64_t stride = load.strides[d];
        if (distance <= 0 || stride == 0 || distance % stride != 0 || distance / stride >= consumer.sizes[d]) continue;
        Kernel front = consumer;
        Kernel back = consumer;
        narrow(front, d, 0, distance / stride);
        narrow(back, d, distance / stride, consumer.sizes[d]);
        std::vector<Kernel> pieces = cut(std::move(front), node, parts, depth - 1);
        if (pieces.empty()) continue;
        const std::vector<Kernel> others = cut(std::move(back), node, parts, depth - 1);
        if (others.empty()) continue;
        pieces.insert(pieces.end(), others.begin(), others.end());
        return pieces;
      }
    }
    return {};
  }

  void absorb(Kernel kernel, int op) {
    for (size_t node = 0; node < kernel.nodes.size(); ++node) {
      const std::vector<int> parts = producers(kernel, node);
      for (int part : parts) {
        if (auto result = inlined(kernel, node, kernel_at(part))) return absorb(std::move(*result), op);
      }
      // Cutting adds launches. That is no price to pay for a small table, or for one that many kernels read.
      // The pieces of a norm would no longer share a launch.
      if (parts.size() < 2 || fates_[parts[0]].reduced || is_broadcast(kernel, kernel.nodes[node].access) ||
          fates_[parts[0]].readers > kMaxReadersCut) {
        continue;
      }
      std::vector<Kernel> pieces = cut(kernel, node, parts, 3);
      if (pieces.size() < 2 || pieces_ + pieces.size() - 1 > kMaxPieces) continue;
      pieces_ += pieces.size() - 1;
      for (Kernel& piece : pieces) {
        simplify(piece);
        absorb(std::move(piece), op);
      }
      return;
    }
    push({op, std::move(kernel)});
  }

  const Tape& tape_;
  std::vector<std::vector<int>> definitions_;  // by buffer: the kernel steps whose store is still intact
  std::vector<int> last_write_;                // by buffer: a step
  std::vector<Step> steps_;                    // each pointwise kernel here has one store
  std::vector<Fate> fates_;                    // by step
  Fate fate_;                                  // of the current result
  size_t pieces_ = 0;                          // of the current result
};

}  // namespace

std::vector<Step> inline_producers(const Tape& tape, const Lowerings& lowerings) {
  return Inliner(tape, lowerings).take();
}

}  // namespace respool
