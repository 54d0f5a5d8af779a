#include "report/analysis/match_runs.h"

#include <algorithm>
#include <span>

#include "report/io/text.h"
#include "base/add_once.h"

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
    std::map<int, Clock> lanes;
    for (const PlanMark::Slot& slot : graph.slots) {
      Clock& clock = lanes[slot.lane];
      for (const int other : slot.waits) {
        if (other < graph.step || other - graph.step >= std::ssize(clocks_)) continue;
        for (const auto& [lane, step] : clocks_[other - graph.step]) clock[lane] = std::max(clock[lane], step);
      }
      clock[slot.lane] = graph.step + static_cast<int>(clocks_.size());
      clocks_.push_back(clock);
    }
  }

  bool precedes(int step, int later) const {
    const Clock& clock = clocks_[later - graph_.step];
    const auto found = clock.find(graph_.slots[step - graph_.step].lane);
    return found != clock.end() && found->second >= step;
  }

 private:
  using Clock = std::map<int, int>;  // the last step of each lane

  const PlanMark& graph_;
  std::vector<Clock> clocks_;
};

struct Twin {
  Event event;
  int step;
};

// If they differ in their work, nothing tells which of them is which.
void share_if_unlike(Report& report, std::span<Twin> twins) {
  const Event first = twins[0].event;
  const auto is_alike = [&](const Twin& twin) {
    return twin.event.name == first.name && twin.event.shapes == first.shapes;
  };
  if (std::ranges::all_of(twins, is_alike)) return;
  Event shared{.scope = first.scope, .name = first.name};
  std::vector<ScopeId> sharers;
  for (const Twin& twin : twins) {
    const Event& event = twin.event;
    if (event.name != first.name) shared.name = first.kernel;
    shared.scope = report.scopes.common_ancestor(shared.scope, event.scope);
    for (const ScopeId scope : event.sharers < 0 ? std::vector{event.scope} : report.sharers[event.sharers]) {
      add_once(sharers, scope);
    }
    shared.flops += event.flops / static_cast<double>(twins.size());
    shared.unknown_flops = std::max(shared.unknown_flops, event.unknown_flops);
    shared.bytes += event.bytes / static_cast<double>(twins.size());
  }
  if (sharers.size() > 1) {
    shared.sharers = static_cast<int32_t>(report.sharers.size());
    report.sharers.push_back(std::move(sharers));
  }
  for (Twin& twin : twins) twin.event = shared;
}

// Cuts the twins of one launch into runs whose members can only change places with each other.
void share_unordered(Report& report, std::vector<Twin>& twins, const StepOrder& order) {
  size_t begin = 0;
  size_t last = 0;
  for (size_t i = 0; i < twins.size(); ++i) {
    for (size_t later = std::max(last, i) + 1; later < twins.size(); ++later) {
      if (!order.precedes(twins[i].step, twins[later].step)) last = later;
    }
    if (last > i) continue;
    share_if_unlike(report, std::span(twins).subspan(begin, i + 1 - begin));
    begin = i + 1;
  }
}

void take_over(Event& kernel, Event twin) {
  std::tie(twin.id, twin.mark, twin.stream, twin.kernel, twin.grid) =
      std::tie(kernel.id, kernel.mark, kernel.stream, kernel.kernel, kernel.grid);
  std::tie(twin.start, twin.duration, twin.gap, twin.stall) =
      std::tie(kernel.start, kernel.duration, kernel.gap, kernel.stall);
  kernel = twin;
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
    for (const auto& [launch, twins] : twins_of(graph)) {
      expected += std::ssize(twins);
      std::vector<Event*>& found = by_launch[launch];
      if (found.size() != twins.size()) continue;
      for (size_t i = 0; i < twins.size(); ++i) take_over(*found[i], twins[i].event);
      found.clear();
    }
    for (const auto& entry : by_launch) {
      for (Event* kernel : entry.second) kernel->scope = kNoScope;
    }
    return std::max<int64_t>(expected - std::ssize(kernels), 0);
  }

 private:
  using Twins = std::map<Launch, std::vector<Twin>>;

  const Twins& twins_of(const PlanMark& graph) {
    const auto [place, is_new] = twins_.try_emplace({graph.plan, graph.step, graph.slots.size()});
    Twins& twins = place->second;
    if (!is_new) return twins;
    for (int step = graph.step; step < graph.step + std::ssize(graph.slots); ++step) {
      for (const Event* event : by_step_[{graph.plan, step}]) {
        twins[launch_of(report_.names, *event)].push_back({*event, step});
      }
    }
    const StepOrder order(graph);
    for (auto& entry : twins) share_unordered(report_, entry.second, order);
    return twins;
  }

  Report& report_;
  std::map<std::pair<int, int>, std::vector<const Event*>> by_step_;
  std::map<std::tuple<int, int, size_t>, Twins> twins_;  // by graph
};

}  // namespace

double attribute_eager_kernels(Section& section, const Section& ops) {
  struct Group {
    std::vector<const Event*> twins;
    std::vector<Event*> kernels;
  };
  std::map<std::tuple<int32_t, int32_t, Launch>, Group> groups;  // only on one stream is the order that of the launches
  const auto group_of = [&](const Event& e) -> Group& {
    return groups[{e.device, e.stream, {e.kernel, e.grid, e.launch}}];
  };
  for (const Event& event : ops.events) {
    if (event.kind == Event::Kind::Device) group_of(event).twins.push_back(&event);
  }
  for (Event& event : section.events) {
    if (event.kind == Event::Kind::Device) group_of(event).kernels.push_back(&event);
  }
  double all = 0;
  double matched = 0;
  int64_t missing = 0;
  for (const auto& entry : groups) {
    const auto& [twins, kernels] = entry.second;
    missing += std::ssize(twins) * section.calls - std::ssize(kernels);
    const bool has_twins = std::ssize(kernels) == std::ssize(twins) * section.calls;
    for (size_t i = 0; i < kernels.size(); ++i) {
      all += kernels[i]->duration;
      kernels[i]->scope = kNoScope;
      if (!has_twins) continue;
      matched += kernels[i]->duration;
      take_over(*kernels[i], *twins[i % twins.size()]);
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
