#include <algorithm>

#include "kernels/space.h"
#include "plan/fusion.h"

namespace respool {
namespace {

// A try takes longer the more stores a kernel has, and a full one would be tried for each slice that follows it.
constexpr size_t kMaxEffort = 4 * kMaxStores;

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
  if (!ordered) return std::nullopt;
  prune(result);
  if (result.nodes.size() > kMaxNodes) return std::nullopt;
  simplify(result);
  if (!is_race_free(result)) return std::nullopt;
  return result;
}

bool may_combine(const Kernel& first, const Kernel& second) {
  return first.numel() == second.numel() && !first.reduction && !second.reduction &&
         first.stores.size() + second.stores.size() <= kMaxStores && first.ops.size() + second.ops.size() <= kMaxOps;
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

class Merger {
 public:
  explicit Merger(const Tape& tape) : tape_(tape) {}

  void append(Step step) {
    steps_.push_back(std::move(step));
    effort_.push_back(0);
    while (steps_.back().kernel && merge_last()) {
    }
  }

  std::vector<Step> take() { return std::move(steps_); }

 private:
  // Merges the last step with one before it. Returns false if there is none that fits.
  bool merge_last() {
    const int last = static_cast<int>(steps_.size()) - 1;
    const std::vector<BufferId> touched = steps_[last].touches(tape_);
    for (int earlier = last - 1; earlier >= 0 && last - earlier <= kReach; --earlier) {
      const Step& step = steps_[earlier];
      if (!step.kernel || effort_[earlier] > kMaxEffort || !may_combine(*step.kernel, *steps_[last].kernel)) continue;
      if (!intersect(step.touches(tape_), touched)) continue;
      if (merge(earlier, last)) return true;
      effort_[earlier] += step.kernel->stores.size();
    }
    return false;
  }

  bool merge(int earlier, int last) {
    const auto can_cross = [&](int moving) {
      return std::all_of(steps_.begin() + earlier + 1, steps_.begin() + last,
                         [&](const Step& between) { return commutes(tape_, steps_[moving], between); });
    };
    const bool sinks = can_cross(earlier);
    if (!sinks && !can_cross(last)) return false;
    auto merged = combine(*steps_[earlier].kernel, *steps_[last].kernel);
    if (!merged) return false;
    const auto [kept, gone] = sinks ? std::pair(last, earlier) : std::pair(earlier, last);
    steps_[kept].kernel = std::move(merged);
    effort_[kept] = 0;
    steps_.erase(steps_.begin() + gone);
    effort_.erase(effort_.begin() + gone);
    return true;
  }

  const Tape& tape_;
  std::vector<Step> steps_;
  std::vector<size_t> effort_;  // by step: its stores, once for each merge that failed since it last grew
};

}  // namespace

void merge_kernels(const Tape& tape, std::vector<Step>& steps) {
  Merger merger(tape);
  for (Step& step : steps) merger.append(std::move(step));
  steps = merger.take();
}

}  // namespace respool
