#include "plan/plan.h"

#include <algorithm>
#include <utility>

#include "plan/passes.h"

namespace respool {

std::vector<BufferId> Step::touches(const Tape& tape) const {
  std::vector<BufferId> buffers = reads(tape);
  for (BufferId buffer : writes(tape)) buffers.push_back(buffer);
  return buffers;
}

int streams_used(const Schedule& slots) {
  int streams = 1;
  for (const ScheduledStep& slot : slots) streams = std::max(streams, slot.stream + 1);
  return streams;
}

Plan make_plan(Tape tape, const PlanOptions& options) {
  Plan plan{.extents = options.extents};
  const auto run = [&](std::string_view name, bool is_on, const auto& pass) {
    if (is_on) pass();
    if (is_on && options.after_pass) options.after_pass(name, tape, plan);
  };
  run("remove_dead_ops", options.remove_dead_ops, [&] { remove_dead_ops(tape); });
  run("merge_repeated_ops", options.merge_repeated_ops, [&] { merge_repeated_ops(tape, options.saves_memory); });
  run("fold_constants", options.fold_constants, [&] { plan.prologue = fold_constants(tape); });
  Lowerings lowerings = options.lower ? options.lower(tape) : Lowerings(tape.ops.size());
  run("fuse", true, [&] {
    plan.steps = fuse(tape, options.tuner ? Lowerings(lowerings) : std::move(lowerings));
    merge_copies(tape, plan.steps);
  });
  if (options.tuner) fuse_matmuls(tape, plan.steps, lowerings, *options.tuner, options.saves_memory);
  if (options.after_pass && has_matmuls(plan)) options.after_pass("fuse_matmuls", tape, plan);
  if (options.tuner) options.tuner->choose_algorithms(tape, plan.steps);
  run("overwrite_dead_inputs", options.overwrite_dead_inputs, [&] { overwrite_dead_inputs(tape, plan.steps); });
  mark_host_steps(tape, plan.steps);
  plan.tape = std::move(tape);
  reschedule(plan, options.streams);
  return plan;
}

void reschedule(Plan& plan, int streams) {
  plan.serial = schedule(plan.tape, plan.steps, 1);
  place_scratch(plan.tape, plan.steps, plan.serial);
  plan.parallel = schedule(plan.tape, plan.steps, streams);
  place_scratch(plan.tape, plan.steps, plan.parallel);
}

bool has_matmuls(const Plan& plan) {
  return std::ranges::any_of(plan.steps, [](const Step& step) { return step.kernel && step.kernel->matmul; });
}

std::vector<bool> find_leading_steps(const Plan& plan, const Schedule& schedule) {
  std::vector<bool> leads(plan.steps.size());
  if (!has_matmuls(plan)) return leads;
  const auto is_ours = [&](int step) { return plan.steps[step].kernel && !plan.steps[step].on_host; };
  std::vector<int> last_on(kMaxStreams, -1);
  for (int step = 0; step < std::ssize(plan.steps); ++step) {
    if (const int before = std::exchange(last_on[schedule[step].stream], step); before >= 0)
      leads[before] = is_ours(before) && is_ours(step);
  }
  for (int step = 0; step < std::ssize(plan.steps); ++step) {
    for (const int awaited : schedule[step].waits) leads[awaited] = leads[awaited] && is_ours(step);
  }
  return leads;
}

int64_t peak_scratch(const Plan& plan) {
  std::vector<bool> live(plan.tape.buffers.size());
  int64_t now = 0;
  int64_t peak = 0;
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    for (BufferId b : plan.serial[step].releases) now -= plan.tape.buffers[b].bytes;
    for (BufferId b : plan.steps[step].touches(plan.tape)) {
      if (plan.tape.buffers[b].kind == Buffer::Kind::Temporary && !live[b]) now += plan.tape.buffers[b].bytes;
      live[b] = true;
    }
    peak = std::max(peak, now);
  }
  return peak;
}

bool is_launch_bound(const Plan& plan) {
  constexpr int64_t kSmallStep = 4 << 20;  // bytes, which a device moves in about the time of a launch
  int64_t bytes = 0;
  size_t on_host = 0;
  for (const Step& step : plan.steps) {
    for (BufferId b : step.touches(plan.tape)) bytes += plan.tape.buffers[b].bytes;
    on_host += step.on_host;
  }
  return bytes < kSmallStep * std::ssize(plan.steps) && on_host * 4 <= plan.steps.size();
}

int64_t state_bytes(const Tape& tape) {
  int64_t bytes = 0;
  for (const Buffer& buffer : tape.buffers) bytes += buffer.kind == Buffer::Kind::State ? buffer.bytes : 0;
  return bytes;
}

}  // namespace respool
