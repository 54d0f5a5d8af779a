#include <algorithm>

#include "kernels/space.h"
#include "plan/fusion.h"

namespace respool {
namespace {

std::vector<Access*> accesses_of(Kernel& kernel) {
  std::vector<Access*> accesses;
  kernel.for_each_access([&](Access& access) { accesses.push_back(&access); });
  return accesses;
}

// `first`, moved into the space of `second` by a one-to-one map, and then `second`.
std::optional<Kernel> concatenate(const Kernel& first, const IndexMap& map, const Kernel& second) {
  Kernel result{second.sizes, {}, {}, second.ops};
  result.add_ops(first.ops);
  std::vector<int> moved = append_nodes(result, first.nodes, [&](Node load) {
    load.access = map.apply(load.access);
    return result.add(load);
  });
  for (const Store& store : first.stores) result.stores.push_back({map.apply(store.access), moved[store.node]});

  bool ordered = true;
  moved = append_nodes(result, second.nodes, [&](const Node& load) {
    for (const Store& store : result.stores) {
      if (store.access == load.access) return store.node;
      ordered &= disjoint(result.sizes, store.access, result.sizes, load.access);
    }
    return result.add(load);
  });
  for (const Store& store : second.stores) {
    std::erase_if(result.stores, [&](const Store& earlier) { return earlier.access == store.access; });
    result.stores.push_back({store.access, moved[store.node]});
  }
  if (!ordered || result.stores.size() > kMostStores) return std::nullopt;
  prune(result);
  if (result.nodes.size() > kMostNodes) return std::nullopt;
  simplify(result);
  if (!is_race_free(result)) return std::nullopt;
  return result;
}

bool may_combine(const Kernel& first, const Kernel& second) {
  return first.numel() == second.numel() && !first.reduction && !second.reduction &&
         first.ops.size() + second.ops.size() <= kMostOps;
}

// The kernels' spaces are matched through a buffer that both walk over in full.
std::optional<Kernel> combine(Kernel& first, Kernel& second) {
  const std::vector<Access*> candidates = accesses_of(second);
  // A match goes by layouts alone, so all the slices of a buffer give the same one.
  std::vector<std::pair<const Access*, const Access*>> tried;
  const auto same_layout = [](const Access* a, const Access* b) {
    return a->dtype == b->dtype && a->strides == b->strides;
  };
  for (const Access* shared : accesses_of(first)) {
    for (size_t i = 0; i < candidates.size(); ++i) {
      const auto is_alike = [&](const auto& pair) {
        return same_layout(pair.first, shared) && same_layout(pair.second, candidates[i]);
      };
      if (candidates[i]->buffer != shared->buffer || std::ranges::any_of(tried, is_alike)) continue;
      tried.emplace_back(shared, candidates[i]);
      if (!is_nested(second.sizes, candidates[i]->strides)) continue;
      Access anchor = *shared;
      anchor.offset = candidates[i]->offset;
      Kernel refined = second;
      const auto map = locate(refined, *accesses_of(refined)[i], first.sizes, anchor);
      if (!map) continue;
      if (auto result = concatenate(first, *map, refined)) return result;
    }
  }
  return std::nullopt;
}

// Merges the last step with one before it. Returns false if there is none that fits.
bool merge_last(const Tape& tape, std::vector<Step>& steps) {
  const auto last = std::prev(steps.end());
  for (auto earlier = last; last->kernel && earlier != steps.begin() && last - earlier < kReach;) {
    --earlier;
    if (!earlier->kernel || !may_combine(*earlier->kernel, *last->kernel)) continue;
    if (!intersect(earlier->touches(tape), last->touches(tape))) continue;
    const auto can_cross = [&](const Step& moving) {
      return std::all_of(earlier + 1, last, [&](const Step& between) { return commutes(tape, moving, between); });
    };
    const bool sinks = can_cross(*earlier);
    if (!sinks && !can_cross(*last)) continue;
    auto merged = combine(*earlier->kernel, *last->kernel);
    if (!merged) continue;
    (sinks ? last : earlier)->kernel = std::move(merged);
    steps.erase(sinks ? earlier : last);
    return true;
  }
  return false;
}

}  // namespace

void merge_kernels(const Tape& tape, std::vector<Step>& steps) {
  std::vector<Step> merged;
  for (Step& step : steps) {
    merged.push_back(std::move(step));
    while (merge_last(tape, merged)) {
    }
  }
  steps = std::move(merged);
}

}  // namespace respool
