#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "kernels/cuda/codegen.h"
#include "kernels/kernel.h"
#include "tape/tape.h"

namespace respool {

// One launch: an op of the tape, left to ATen, or a fused kernel.
struct Step {
  int op = -1;
  std::optional<Kernel> kernel;
  bool on_host = false;  // a CUDA graph cannot hold it, so it runs between graphs

  std::vector<BufferId> reads(const Tape& tape) const { return kernel ? kernel->reads() : tape.ops[op].reads(); }
  std::vector<BufferId> writes(const Tape& tape) const { return kernel ? kernel->writes() : tape.ops[op].writes(); }
  std::vector<BufferId> touches(const Tape& tape) const;
};

// Where and when a step runs. Steps are always issued in order.
struct ScheduledStep {
  int stream = 0;
  std::vector<int> waits;          // steps on other streams that must finish first
  std::vector<BufferId> releases;  // scratch to give back just before it
};
using Schedule = std::vector<ScheduledStep>;

inline constexpr int kMaxStreams = 3;

int streams_used(const Schedule& slots);

// For each op of a tape, the kernels that give its bits: none if it is left to ATen, several for a concatenation
// or a norm. They run in order.
using Lowerings = std::vector<std::vector<Kernel>>;

struct Plan;

struct PlanOptions {
  bool remove_dead_ops = true;
  bool merge_repeated_ops = true;
  bool fold_constants = true;
  bool overwrite_dead_inputs = true;
  bool saves_memory = false;              // no large result is kept for longer than eager keeps it
  std::function<Lowerings(Tape&)> lower;  // it may add temporaries; no fusion if empty
  int streams = kMaxStreams;
  Extents extents = Extents::Fixed;
  // A callback for listings. It gets the passes that come before scheduling, and a plan that does not hold its tape
  // yet.
  std::function<void(std::string_view pass, const Tape&, const Plan&)> after_pass;
};

struct Plan {
  Tape tape;
  Tape prologue;  // run once, for the buffers that are temporaries there and constants in `tape`
  std::vector<Step> steps;
  Schedule serial;
  Schedule parallel;
  Extents extents = Extents::Fixed;  // of its CUDA kernels
};

Plan make_plan(Tape tape, const PlanOptions& options);

// Lays out the schedules again after a step's `on_host` has changed.
void reschedule(Plan& plan, int streams);

// The most bytes of temporaries that are alive at once on one stream, without what ops allocate for themselves.
int64_t peak_scratch(const Plan& plan);

// True if the steps are so small, and so few of them run on the host, that launching them takes longer than the
// device does.
bool is_launch_bound(const Plan& plan);

int64_t state_bytes(const Tape& tape);

}  // namespace respool
