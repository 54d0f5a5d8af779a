#pragma once

#include "report/model/trace.h"

// Kernels that were timed with few marks learn what they are from a reference run with all of them.
namespace respool::report {

// What a profile's mark stands for in a plan: one step, or the launch of a CUDA graph that holds several.
struct PlanMark {
  struct ScheduledStep {
    int stream = 0;
    std::vector<int> waits;  // steps
  };
  int plan = -1;  // none, for other marks. A plan that is run from two scopes has two numbers.
  int step = 0;
  std::vector<ScheduledStep> slots;  // of a graph's steps, from `step` on
};

struct MarkedSection {
  Section section;
  std::vector<PlanMark> marks;  // by Event::mark
};

// The profiler does not say which step a graph's kernel belongs to. So each takes the op and the module of its
// counterpart in the reference run `steps`, where the same plans ran step by step: the kernel with the same name and
// launch, at the same place among those. Counterparts that differ and that the graph may reorder are shared, and a
// kernel without a counterpart stays unattributed. Returns the share of the graphs' time that found a counterpart.
double attribute_graph_kernels(Report& report, MarkedSection& replay, const MarkedSection& steps);

// For a section in which only the calls are marked. Each kernel takes its op and its module from its counterpart in the
// reference run `ops`, which is one such call with every op marked: the kernel with the same stream, name and launch,
// at the same place among those. A kernel without a counterpart stays unattributed, and those that the calls lack count
// as dropped. Returns the share of the calls' time that found a counterpart.
double attribute_eager_kernels(Section& section, const Section& ops);

}  // namespace respool::report
