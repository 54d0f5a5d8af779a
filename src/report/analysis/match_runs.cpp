#include "report/analysis/match_runs.h"

#include <algorithm>
#include <span>

#include "base/add_once.h"
#include "report/io/text.h"

namespace respool::report {
namespace {

using Launch = std::tuple<Name, Name, size_t>;

// In a graph, a copy or a fill may run as a kernel of the driver's, such as "memcpy32_post".
Launch launch_of(Names& names, const Event& event) {
  const std::string start = lowered((*event.kernel).substr(0, 6));
  if (start == "memcpy" || start == "memset") return {names(start), {}, 0};
  return {event.kernel, event.grid, event.launch};
}

// Which of a graph's steps are sure to have finished before another starts.
class StepOrder {
 public:
  explicit StepOrder(const PlanMark& graph) : graph_(graph) {
    std::map<int, Clock> streams;
    for (const PlanMark::ScheduledStep& slot : graph.slots) {
      Clock& clock = streams[slot.stream];
      for (const int other : slot.waits) {
        if (other < graph.step || other - graph.step >= std::ssize(clocks_)) continue;
        for (const auto& [stream, step] : clocks_[other - graph.step]) clock[stream] = std::max(clock[stream], step);
      }
      clock[slot.stream] = graph.step + static_cast<int>(clocks_.size());
      clocks_.push_back(clock);
    }
  }

  bool precedes(int step, int later) const {
    const Clock& clock = clocks_[later - graph_.step];
    const auto found = clock.find(graph_.slots[step - graph_.step].stream);
    return found != clock.end() && found->second >= step;
  }

 private:
  using Clock = std::map<int, int>;  // the last step of each stream

  const PlanMark& graph_;
  std::vector<Clock> clocks_;
};

struct Reference {
  Event event;
  int step;
};

// If they differ in their work, nothing tells which of them is which.
void share_if_unlike(Report& report, std::span<Reference> references) {
  const Event first = references[0].event;
  const auto is_alike = [&](const Reference& reference) {
    return reference.event.name == first.name && reference.event.shapes == first.shapes;
  };
  if (std::ranges::all_of(references, is_alike)) return;
  Event shared{.scope = first.scope, .name = first.name};
  std::vector<ScopeId> sharers;
  for (const Reference& reference : references) {
    const Event& event = reference.event;
    if (event.name != first.name) shared.name = first.kernel;
    shared.scope = report.scopes.common_ancestor(shared.scope, event.scope);
    for (const ScopeId scope : event.sharers < 0 ? std::vector{event.scope} : report.sharers[event.sharers]) {
      add_once(sharers, scope);
    }
    shared.flops += event.flops / static_cast<double>(references.size());
    shared.unknown_flops = std::max(shared.unknown_flops, event.unknown_flops);
    shared.bytes += event.bytes / static_cast<double>(references.size());
  }
  if (sharers.size() > 1) {
    shared.sharers = static_cast<int32_t>(report.sharers.size());
    report.sharers.push_back(std::move(sharers));
  }
  for (Reference& reference : references) reference.event = shared;
}

// Cuts the references of one launch into runs whose members can only change places with each other.
void share_unordered(Report& report, std::vector<Reference>& references, const StepOrder& order) {
  size_t begin = 0;
  size_t last = 0;
  for (size_t i = 0; i < references.size(); ++i) {
    for (size_t later = std::max(last, i) + 1; later < references.size(); ++later) {
      if (!order.precedes(references[i].step, references[later].step)) last = later;
    }
    if (last > i) continue;
    share_if_unlike(report, std::span(references).subspan(begin, i + 1 - begin));
    begin = i + 1;
  }
}

void take_over(Event& kernel, Event reference) {
  std::tie(reference.id, reference.mark, reference.stream, reference.kernel, reference.grid) =
      std::tie(kernel.id, kernel.mark, kernel.stream, kernel.kernel, kernel.grid);
  std::tie(reference.start, reference.duration, reference.gap, reference.stall) =
      std::tie(kernel.start, kernel.duration, kernel.gap, kernel.stall);
  kernel = reference;
}

class Matcher {
 public:
  Matcher(Report& report, const MarkedSection& steps) : report_(report) {
    for (const Event& event : steps.section.events) {
      if (event.mark < 0 || event.kind != Event::Kind::Device) continue;
      const PlanMark& mark = steps.marks[event.mark];
      if (mark.plan < 0) continue;
      std::vector<const Event*>& kernels = by_step_[{mark.plan, mark.step}];
      if (kernels.empty() || kernels[0]->mark == event.mark) kernels.push_back(&event);  // of its first run
    }
  }

  // Returns the number of kernels that are missing.
  int64_t match(const PlanMark& graph, std::vector<Event*> kernels) {
    std::ranges::stable_sort(kernels, {}, &Event::start);
    std::map<Launch, std::vector<Event*>> by_launch;
    for (Event* kernel : kernels) by_launch[launch_of(report_.names, *kernel)].push_back(kernel);
    int64_t expected = 0;
    for (const auto& [launch, references] : references_of(graph)) {
      expected += std::ssize(references);
      std::vector<Event*>& found = by_launch[launch];
      if (found.size() != references.size()) continue;
      for (size_t i = 0; i < references.size(); ++i) take_over(*found[i], references[i].event);
      found.clear();
    }
    for (const auto& entry : by_launch) {
      for (Event* kernel : entry.second) kernel->scope = kNoScope;
    }
    return std::max<int64_t>(expected - std::ssize(kernels), 0);
  }

 private:
  using References = std::map<Launch, std::vector<Reference>>;

  const References& references_of(const PlanMark& graph) {
    const auto [place, is_new] = references_.try_emplace({graph.plan, graph.step, graph.slots.size()});
    References& references = place->second;
    if (!is_new) return references;
    for (int step = graph.step; step < graph.step + std::ssize(graph.slots); ++step) {
      for (const Event* event : by_step_[{graph.plan, step}]) {
        references[launch_of(report_.names, *event)].push_back({*event, step});
      }
    }
    const StepOrder order(graph);
    for (auto& entry : references) share_unordered(report_, entry.second, order);
    return references;
  }

  Report& report_;
  std::map<std::pair<int, int>, std::vector<const Event*>> by_step_;
  std::map<std::tuple<int, int, size_t>, References> references_;  // by graph
};

}  // namespace

double attribute_eager_kernels(Section& section, const Section& ops) {
  struct Group {
    std::vector<const Event*> references;
    std::vector<Event*> kernels;
  };
  std::map<std::tuple<int32_t, int32_t, Launch>, Group> groups;  // only on one stream is the order that of the launches
  const auto group_of = [&](const Event& e) -> Group& {
    return groups[{e.device, e.stream, {e.kernel, e.grid, e.launch}}];
  };
  for (const Event& event : ops.events) {
    if (event.kind == Event::Kind::Device) group_of(event).references.push_back(&event);
  }
  for (Event& event : section.events) {
    if (event.kind == Event::Kind::Device) group_of(event).kernels.push_back(&event);
  }
  double all = 0;
  double matched = 0;
  int64_t missing = 0;
  for (const auto& entry : groups) {
    const auto& [references, kernels] = entry.second;
    missing += std::ssize(references) * section.calls - std::ssize(kernels);
    const bool has_references = std::ssize(kernels) == std::ssize(references) * section.calls;
    for (size_t i = 0; i < kernels.size(); ++i) {
      all += kernels[i]->duration;
      kernels[i]->scope = kNoScope;
      if (!has_references) continue;
      matched += kernels[i]->duration;
      take_over(*kernels[i], *references[i % references.size()]);
    }
  }
  section.dropped = std::max(section.dropped, missing);
  return all > 0 ? matched / all : 0;
}

double attribute_graph_kernels(Report& report, MarkedSection& replay, const MarkedSection& steps) {
  std::map<int32_t, std::vector<Event*>> launches;
  for (int32_t mark = 0; mark < std::ssize(replay.marks); ++mark) {
    if (!replay.marks[mark].slots.empty()) launches[mark];
  }
  for (Event& event : replay.section.events) {
    if (const auto found = launches.find(event.mark); found != launches.end()) found->second.push_back(&event);
  }
  Matcher matcher(report, steps);
  double all = 0;
  double matched = 0;
  for (const auto& [mark, kernels] : launches) {
    replay.section.dropped += matcher.match(replay.marks[mark], kernels);
    for (const Event* kernel : kernels) {
      all += kernel->duration;
      matched += kernel->scope == kNoScope ? 0 : kernel->duration;
    }
  }
  return all > 0 ? matched / all : 0;
}

}  // namespace respool::report
