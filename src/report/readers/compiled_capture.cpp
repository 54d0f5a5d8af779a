#include "report/readers/compiled_capture.h"

#include <algorithm>
#include <optional>
#include <span>

#include "report/io/text.h"

namespace respool::report {
namespace {

// The kernels of each run of a captured graph, by the graph and the run.
template <typename Part, typename Events>
std::map<std::pair<int, int>, std::vector<Part*>> captured_runs(Events& events, Json json) {
  std::vector<std::pair<int, int>> marks;
  for_each_at(json, "notes",
              [&](Json note) { marks.emplace_back(number_at(note, "graph", -1), number_at(note, "graph_run")); });
  std::map<std::pair<int, int>, std::vector<Part*>> runs;
  for (Part& event : events) {
    if (event.mark >= 0 && marks[event.mark].first >= 0 && !event.kernel.empty())
      runs[marks[event.mark]].push_back(&event);
  }
  return runs;
}

// A graph may copy or fill memory by a kernel, where a stream uses the copy engine.
bool are_same_kernel(const Event& a, const Event& b) {
  if (a.kernel == b.kernel) return a.grid == b.grid;
  const std::string start = lowered((*a.kernel).substr(0, 6));
  return (start == "memcpy" || start == "memset") && start == lowered((*b.kernel).substr(0, 6));
}

// The fewest kernels to pass over on each side until the two agree again.
std::optional<std::pair<size_t, size_t>> next_agreement(std::span<Event* const> real,
                                                        std::span<const Event* const> references) {
  constexpr size_t kFarthest = 16;
  for (size_t both = 0; both <= kFarthest; ++both) {
    for (size_t i = 0; i <= std::min(both, real.size()); ++i) {
      const size_t j = both - i;
      if (i == real.size() ? j == references.size()
                           : j < references.size() && are_same_kernel(*real[i], *references[j]))
        return {{i, j}};
    }
  }
  return std::nullopt;
}

void take_identity(Event& event, const Event& reference) {
  std::tie(event.scope, event.sharers, event.name, event.shapes, event.where, event.code) =
      std::tie(reference.scope, reference.sharers, reference.name, reference.shapes, reference.where, reference.code);
}

void pair_up(std::span<Event* const> real, std::span<const Event* const> references) {
  while (!real.empty() && !references.empty()) {
    // What has a scope ran outside the graph, as the copies of its inputs do.
    if (real[0]->scope != kNoScope && !are_same_kernel(*real[0], *references[0])) {
      real = real.subspan(1);
      continue;
    }
    const auto skipped = next_agreement(real, references);
    if (!skipped) return;
    const auto [in_real, in_references] = *skipped;
    // A library can choose other kernels in a graph. If only one op lies between two that agree, they are its own.
    if (in_references > 0 && references[0]->mark == references[in_references - 1]->mark) {
      for (Event* event : real.first(in_real)) take_identity(*event, *references[0]);
    }
    if (in_real == real.size()) return;
    Event& event = *real[in_real];
    const Event& reference = *references[in_references];
    take_identity(event, reference);
    std::tie(event.flops, event.bytes, event.compute_floor, event.memory_floor) =
        std::tie(reference.flops, reference.bytes, reference.compute_floor, reference.memory_floor);
    real = real.subspan(in_real + 1);
    references = references.subspan(in_references + 1);
  }
}

}  // namespace

void drop_unknown_scopes(Section& section, Json json) {
  std::vector<bool> unknown;
  for_each_at(json, "notes", [&](Json note) {
    bool flag = false;
    unknown.push_back(!note["unattributed"].get(flag) && flag);
  });
  for (Event& event : section.events) {
    if (event.mark >= 0 && unknown[event.mark]) event.scope = kNoScope;
  }
}

void attribute_captured_kernels(Section& replay, Json replay_json, const Section& ungraphed, Json ungraphed_json) {
  const auto references = captured_runs<const Event>(ungraphed.events, ungraphed_json);
  for (const auto& [run, kernels] : captured_runs<Event>(replay.events, replay_json)) {
    const auto reference = references.lower_bound({run.first, 0});
    if (reference != references.end() && reference->first.first == run.first) pair_up(kernels, reference->second);
  }
  for (Event& event : replay.events) {
    if (event.scope == kNoScope && !event.kernel.empty()) event.name = event.kernel;
  }
}

}  // namespace respool::report
