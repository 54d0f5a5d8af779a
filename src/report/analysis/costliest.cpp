#include "report/analysis/costliest.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <set>

#include "report/analysis/layers.h"

namespace respool::report {
namespace {

constexpr double kLeastShare = 0.01;  // of a section's time, below the top level
constexpr double kWholeShare = 0.99;  // of a module's time, from which on one inside it stands for it

class CostTree {
 public:
  CostTree(const Report& report, const std::vector<Summary>& summaries)
      : scopes_(report.scopes), summaries_(summaries), children_(scopes_.size()), forms_(scopes_.size()) {
    std::vector<const Summary*> all;
    for (const Summary& summary : summaries) {
      all.push_back(&summary);
      for (const SlowLayer& layer : slow_layers(report, summary)) slow_.insert(layer.scope);
    }
    for (const ScopeId scope : tree_order(scopes_, all)) {
      if (scope != kRoot) children_[scopes_[scope].parent].push_back(scope);
    }
    for (const Event& event : summaries[0].section->events) {
      if (event.kind == Event::Kind::Device && event.scope != kNoScope) forms_[event.scope] += TextHash()(*event.name);
    }
    for (ScopeId scope = scopes_.size() - 1; scope > kRoot; --scope) forms_[scopes_[scope].parent] += forms_[scope];
  }

  // Half of the rows are open to the top level whatever its cost: a model's heads and signposts are small.
  std::vector<CostlyModule> rows(size_t most) {
    Node root{{kRoot}};
    open(root);
    std::vector<Node*> candidates;
    for (Node& node : root.inner) candidates.push_back(&node);
    for (size_t shown = 0; shown < most && !candidates.empty(); ++shown) {
      const bool is_reserved = shown < std::min(root.inner.size(), most / 2);
      const auto next = is_reserved ? candidates.begin() : std::ranges::max_element(candidates, {}, &Node::share);
      Node& node = **next;
      candidates.erase(next);
      node.is_shown = true;
      open(node);
      for (Node& inner : node.inner) {
        if (inner.share >= kLeastShare) candidates.push_back(&inner);
      }
    }
    std::vector<CostlyModule> rows;
    list(root, 0, rows);
    return rows;
  }

 private:
  struct Node {
    std::vector<ScopeId> scopes;
    std::string name;
    double share = 0;  // the mean over the sections
    bool is_shown = false;
    std::list<Node> inner;  // the costliest first
  };

  double time_of(const Node& node, const Summary& summary) const {
    double time = 0;
    for (const ScopeId scope : node.scopes) time += summary.modules[scope].total.time;
    return time;
  }

  // "3", or for several numbers "[0-29]", or with gaps "[6 of 0-11]".
  std::string name_of(const std::vector<ScopeId>& scopes) const {
    const size_t stem = stem_of(scopes_, scopes[0]).size();
    const auto by_number = [](std::string_view a, std::string_view b) {
      return std::pair(a.size(), a) < std::pair(b.size(), b);
    };
    std::set<std::string_view, decltype(by_number)> names;
    for (const ScopeId scope : scopes) names.insert(scopes_.short_name(scope));
    if (names.size() == 1) return std::string(*names.begin());
    const std::string first(names.begin()->substr(stem));
    const std::string last(names.rbegin()->substr(stem));
    const size_t span = std::strtoull(last.c_str(), nullptr, 10) - std::strtoull(first.c_str(), nullptr, 10) + 1;
    const std::string count = span == names.size() ? "" : fmt::format("{} of ", names.size());
    return fmt::format("{}[{}{}-{}]", names.begin()->substr(0, stem), count, first, last);
  }

  std::list<Node> nodes_in(const Node& outer) const {
    std::list<Node> nodes;
    std::map<std::tuple<std::string_view, bool, size_t, size_t>, Node*> alike;  // a name, or a stem and what it runs
    for (const ScopeId parent : outer.scopes) {
      for (const ScopeId scope : children_[parent]) {
        const std::string_view name = scopes_.short_name(scope);
        const std::string_view stem = slow_.contains(scope) ? name : stem_of(scopes_, scope);
        Node*& node = stem == name ? alike[{name, false, 0, 0}]
                                   : alike[{stem, true, forms_[scope], summaries_[0].modules[scope].work}];
        if (!node) node = &nodes.emplace_back();
        node->scopes.push_back(scope);
      }
    }
    for (Node& node : nodes) {
      node.name = name_of(node.scopes);
      for (const Summary& summary : summaries_) {
        if (summary.total.time > 0)
          node.share += time_of(node, summary) / summary.total.time / static_cast<double>(summaries_.size());
      }
    }
    nodes.sort([](const Node& a, const Node& b) { return a.share > b.share; });
    return nodes;
  }

  void open(Node& node) const {
    node.inner = nodes_in(node);
    while (!node.name.empty() && !node.inner.empty() && node.inner.front().share >= kWholeShare * node.share) {
      node.name += "." + node.inner.front().name;
      node.scopes = std::move(node.inner.front().scopes);
      node.inner = nodes_in(node);
    }
  }

  void list(const Node& outer, int depth, std::vector<CostlyModule>& rows) const {
    for (const Node& node : outer.inner) {
      if (!node.is_shown) continue;
      rows.push_back({node.name, depth});
      for (const Summary& summary : summaries_) rows.back().times.push_back(time_of(node, summary));
      list(node, depth + 1, rows);
    }
  }

  const Scopes& scopes_;
  const std::vector<Summary>& summaries_;
  std::vector<std::vector<ScopeId>> children_;
  std::vector<size_t> forms_;  // by scope: a hash of the names of its ops in the first section
  std::set<ScopeId> slow_;
};

}  // namespace

std::vector<CostlyModule> costliest_modules(const Report& report, const std::vector<Summary>& summaries,
                                            size_t most_rows) {
  return summaries.empty() ? std::vector<CostlyModule>() : CostTree(report, summaries).rows(most_rows);
}

}  // namespace respool::report
