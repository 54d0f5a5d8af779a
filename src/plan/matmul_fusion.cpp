#include "plan/matmul_fusion.h"

#include <algorithm>

#include "kernels/cuda/tiling.h"
#include "kernels/matmul.h"
#include "kernels/space.h"
#include "plan/fusion.h"

namespace respool {
namespace {

constexpr size_t kMaxSiblings = 4;
constexpr size_t kMaxWeightsOfStage = 2;

// Then one piece of code can compute both.
bool unpack_alike(const Kernel& a, const Kernel& b, int64_t depth) {
  const auto alike = [](const Node& x, const Node& y) {
    return x.code == y.code && x.dtype == y.dtype && x.in == y.in && x.access.strides == y.access.strides;
  };
  return std::ranges::equal(a.nodes, b.nodes, alike) && a.stores[0].node == b.stores[0].node &&
         leading_rank(a.sizes, a.numel() / depth) == leading_rank(b.sizes, b.numel() / depth) &&
         std::equal(a.sizes.begin() + 1, a.sizes.end(), b.sizes.begin() + 1, b.sizes.end());
}

bool are_siblings(const Kernel& a, const Kernel& b) {
  const auto key = [](const Matmul& m) {
    return std::tie(m.rows, m.depth, m.part, m.rounds_parts, m.input, m.unpacks);
  };
  return key(a.matmul) == key(b.matmul) &&
         (!a.matmul.unpacks || unpack_alike(a.weights[0], b.weights[0], a.matmul.depth));
}

const Access& result_of(const Kernel& matmul) { return matmul.stages[0].stores[0].access; }

// Some of a matmul's columns, which a consumer reads.
struct Slice {
  size_t matmul;
  int64_t first;
};

// An access over a result's rows and columns, in the space of a consumer that is aligned to a slice of them.
Access in_space_of(const Kernel& consumer, int64_t rows, const Access& access, int64_t first_column) {
  const size_t row_rank = leading_rank(consumer.sizes, rows);
  Access moved{access.buffer, access.dtype, access.offset + first_column * access.strides[1],
               Dims(consumer.sizes.size())};
  int64_t inner = 1;
  for (size_t d = consumer.sizes.size(); d-- > 0; inner = d == row_rank ? 1 : inner * consumer.sizes[d]) {
    moved.strides[d] = inner * access.strides[d < row_rank ? 0 : 1];
  }
  return moved;
}

// The slices in the order of the consumer's loads. None unless each of its indices reads one row and column of them
// all.
std::vector<Slice> find_slices(std::span<const Kernel* const> matmuls, Kernel& consumer) {
  const int64_t rows = matmuls[0]->matmul.rows;
  std::vector<Slice> slices;
  for (const Node& node : consumer.nodes) {
    for (size_t m = 0; m < matmuls.size() && node.code == Opcode::Load; ++m) {
      const Access& result = result_of(*matmuls[m]);
      if (node.access.buffer != result.buffer) continue;
      if (slices.empty() && !align_to_matrix(consumer, node.access, rows, result.strides[0])) return {};
      const int64_t first = node.access.offset - result.offset;
      const int64_t columns = consumer.numel() / rows;
      const int64_t all = matmuls[m]->stages[0].sizes[1];
      if (first < 0 || first + columns > all || node.access != in_space_of(consumer, rows, result, first) ||
          (columns < all && matmuls[m]->matmul.unpacks)) {
        return {};
      }
      slices.push_back({m, first});
    }
  }
  return slices.size() <= kMaxWeightsOfStage ? slices : std::vector<Slice>();
}

}  // namespace

std::optional<Kernel> with_unpacking(Kernel matmul, Kernel producer) {
  const Kernel& plain = matmul.weights[0];
  const Access& read = plain.nodes[0].access;
  if (matmul.matmul.rows > kMaxUnpackingRows || producer.stores.size() != 1 || producer.numel() != plain.numel())
    return {};
  const Access& written = producer.stores[0].access;
  if (written.dtype != read.dtype || written.offset != read.offset ||
      !align_to_matrix(producer, written, plain.sizes[0], read.strides[0]) || producer.sizes.back() % 8 != 0) {
    return {};
  }
  producer.stores[0].access.buffer = -1;
  matmul.add_ops(producer.ops);
  matmul.matmul.unpacks = true;
  matmul.weights[0] = std::move(producer);
  return matmul;
}

std::optional<Kernel> with_epilogue(std::span<const Kernel* const> matmuls, Kernel consumer,
                                    const std::vector<bool>& is_kept) {
  if (matmuls.size() > 1 && !are_siblings(*matmuls[0], *matmuls[1])) return {};
  const std::vector<Slice> slices = find_slices(matmuls, consumer);
  if (slices.empty()) return {};
  const int64_t rows = matmuls[0]->matmul.rows;
  const int64_t columns = consumer.numel() / rows;
  Kernel fused{.ops = consumer.ops, .matmul = matmuls[0]->matmul};
  Kernel stage{.sizes = consumer.sizes};
  std::vector<std::pair<Access, int>> sums;  // what the consumer loads, and the node that stands for it
  for (const auto& [m, first] : slices) {
    const Kernel& matmul = *matmuls[m];
    if (intersect(consumer.writes(), matmul.reads())) return {};  // another block may not have read it yet
    const Access result = in_space_of(consumer, rows, result_of(matmul), first);
    std::vector<Node> nodes = matmul.stages[0].nodes;
    for (Node& node : nodes) {
      if (node.code == Opcode::MatmulSum) node.bits = sums.size();
      if (node.code == Opcode::Load) node.access = in_space_of(consumer, rows, node.access, first);
    }
    const int sum =
        append_nodes(stage, nodes, [&](const Node& load) { return stage.add(load); })[matmul.stages[0].stores[0].node];
    sums.emplace_back(result, sum);
    bool is_overwritten = false;
    for (const Store& store : consumer.stores) {
      if (store.access.buffer == result.buffer && store.access != result) return {};
      is_overwritten |= store.access == result;
    }
    const bool is_whole = columns == matmul.stages[0].sizes[1];
    if (is_kept[m] && !is_whole) return {};
    if (is_kept[m] && !is_overwritten) stage.stores.push_back({result, sum});
    Kernel& weight = fused.weights.emplace_back(matmul.weights[0]);
    if (!is_whole) narrow(weight, 0, first, first + columns);
    fused.add_ops(matmul.ops);
  }
  const std::vector<int> moved = append_nodes(stage, consumer.nodes, [&](const Node& load) {
    const auto found = std::ranges::find(sums, load.access, &std::pair<Access, int>::first);
    return found == sums.end() ? stage.add(load) : found->second;
  });
  for (const Store& store : consumer.stores) stage.stores.push_back({store.access, moved[store.node]});
  fused.stages.push_back(std::move(stage));
  return fused;
}

std::optional<Kernel> with_sibling(Kernel matmul, const Kernel& sibling) {
  if (!are_siblings(matmul, sibling) || weights_of_stage(matmul) != weights_of_stage(sibling) ||
      matmul.stages.size() + sibling.stages.size() > kMaxSiblings) {
    return {};
  }
  matmul.stages.insert(matmul.stages.end(), sibling.stages.begin(), sibling.stages.end());
  matmul.weights.insert(matmul.weights.end(), sibling.weights.begin(), sibling.weights.end());
  matmul.add_ops(sibling.ops);
  return matmul;
}

}  // namespace respool
