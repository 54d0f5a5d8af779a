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

// A matmul that could take the place of some steps.
struct MatmulOffer {
  Kernel kernel;
  std::vector<Step> replaced;
};

// What the planner asks about matmuls and attention. The tuner knows the precision.
class Tuner {
 public:
  virtual ~Tuner() = default;
  // For each step, the matmul that gives its bits, if it is ATen's and there is one.
  virtual std::vector<std::optional<Kernel>> lower(const Tape& tape, const std::vector<Step>& steps) = 0;
  // Gives a tiling to each kernel that is faster than what it replaces.
  virtual void choose(const Tape& tape, std::span<MatmulOffer> offers) = 0;
  // Gives the steps that are still ATen's a faster kernel or algorithm, where there is one.
  virtual void choose_algorithms(Tape& tape, std::vector<Step>& steps) = 0;
};

struct Plan;

struct PlanOptions {
  bool remove_dead_ops = true;
  bool merge_repeated_ops = true;
  bool fold_constants = true;
  bool overwrite_dead_inputs = true;
  bool saves_memory = false;              // no large result is kept for longer than eager keeps it
  std::function<Lowerings(Tape&)> lower;  // it may add temporaries; no fusion if empty
  std::shared_ptr<Tuner> tuner;           // without one, matmuls and attention stay as they were recorded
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

bool has_matmuls(const Plan& plan);

// By step: true for a kernel after which, on any stream, only kernels come. It may let those start before it has ended,
// which another library's might not wait for. All false in a plan without matmuls, which alone gain by that.
std::vector<bool> find_leading_steps(const Plan& plan, const Schedule& schedule);

// The most bytes of temporaries that are alive at once on one stream, without what ops allocate for themselves.
int64_t peak_scratch(const Plan& plan);

// True if the steps are so small, and so few of them run on the host, that launching them takes longer than the
// device does.
bool is_launch_bound(const Plan& plan);

int64_t state_bytes(const Tape& tape);

}  // namespace respool
