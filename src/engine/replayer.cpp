#include "engine/replayer.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "engine/graph.h"
#include "engine/rehearsal.h"
#include "engine/tensors.h"

namespace respool {
namespace {

// A graph saves a microsecond or two a step. With steps this long that is not worth holding its memory.
constexpr double kLongStep = 40;  // microseconds
// With fewer steps, the copies in and out cost more launches than the graph saves.
constexpr size_t kFewestSteps = 4;
// A graph must take less than this share of the time of the way before it, or the simpler way stays.
constexpr double kWorthwhile = 0.98;
constexpr int kMostUncapturable = 4;
constexpr int64_t kRunsThatRepayCapture = 32;
// Before a pool takes the place of eager's activations, the allocator's cache of those is dropped. That is slow, so
// it is left out for the small plans of which a model can have hundreds.
constexpr int64_t kLargeScratch = 1 << 20;

}  // namespace

Replayer::Replayer(Recording recording, std::span<const Input> inputs, const PlanOptions& options,
                   std::shared_ptr<MemoryPools> pools)
    : program_(std::move(recording), options), pools_(std::move(pools)) {
  note_addresses(inputs);
  // Another thread may run the program on another stream, and must find its constants there.
  program_.wait();
}

Replayer::~Replayer() = default;

bool Replayer::caller_is_capturing(Device device) {
  return device.is_cuda() && cuda::is_capturing(current_stream(device));
}

void Replayer::note_addresses(std::span<const Input> inputs) {
  last_addresses_.clear();
  for (const Input& input : inputs) last_addresses_.push_back(input.address());
}

Outcome Replayer::run(Frame& frame) {
  const std::vector<Device>& devices = program_.accelerators();
  if (devices.size() != 1 || !devices[0].is_cuda() || (device_time_ > 0 && !uses_graph_)) return program_.run(frame);

  const c10::DeviceGuard guard(torch_device(devices[0]));
  cuda::use_device(devices[0].index);
  std::unique_lock lock(Lanes::of(devices[0]).mutex);
  if (device_time_ == 0) {
    if (Outcome outcome = tune(frame.inputs()); !outcome.done()) return outcome;
  }
  if (graph_ && !graph_->accepts(frame.inputs()) && ++misses_ >= patience_) recapture(frame.inputs());
  if (graph_ && graph_->accepts(frame.inputs())) {
    misses_ = 0;
    ++graph_runs_;
    return graph_->run(frame);
  }
  note_addresses(frame.inputs());
  lock.unlock();
  return program_.run(frame);
}

Outcome Replayer::tune(std::span<const Input> inputs) {
  const auto by_steps = [&](Frame& frame) { return program_.run(frame); };
  const Plan& plan = program_.plan();
  double best = 0;
  try {
    Rehearsal reference(program_, inputs, by_steps);
    if (!reference.outcome().done()) return reference.outcome();
    best = reference.time(by_steps);
    // Where a graph is sure to pay, times do not decide: other work on the device can stretch any of them.
    const bool sure = is_launch_bound(plan);
    if (plan.steps.size() >= kFewestSteps && (sure || best < kLongStep * static_cast<double>(plan.steps.size()))) {
      reference.move_outputs_to_host();
      if (peak_scratch(plan) > kLargeScratch) pools_->empty_cache();
      const bool branches = lanes_used(plan.parallel) > 1;
      for (int parallel = 0; parallel <= static_cast<int>(branches); ++parallel) {
        std::unique_ptr<Graph> graph = checked_graph(parallel != 0, inputs, reference);
        const double time = reference.time([&](Frame& frame) { return graph->run(frame); });
        if (time >= best * kWorthwhile && (graph_ || !sure)) continue;
        best = time;
        graph_ = std::move(graph);
        parallel_ = parallel != 0;
      }
    }
  } catch (const std::exception& error) {
    if (best == 0) return {Outcome::Kind::Failed, {}, summary_of(error)};
    graph_problem_ = summary_of(error);
  }
  uses_graph_ = graph_ != nullptr;
  device_time_ = best;
  return {};
}

std::unique_ptr<Graph> Replayer::checked_graph(bool parallel, std::span<const Input> inputs, Rehearsal& reference) {
  const std::vector<BufferId>& changed = program_.changed_buffers();
  std::vector<bool> in_place;
  for (BufferId b = 0; b < std::ssize(inputs); ++b) {
    const bool is_kept = inputs[b].in_object || std::count(changed.begin(), changed.end(), b) > 0;
    in_place.push_back(is_kept && inputs[b].address() == last_addresses_[b]);
  }
  for (int attempt = 0;; ++attempt) {
    const Plan& plan = adjusted_plan_ ? *adjusted_plan_ : program_.plan();
    try {
      auto graph =
          std::make_unique<Graph>(program_, plan, parallel ? plan.parallel : plan.serial, inputs, in_place, *pools_);
      TORCH_CHECK(reference.is_repeated_by([&](Frame& frame) { return graph->run(frame); }),
                  "the graph gave other bits than its steps");
      return graph;
    } catch (const Uncapturable& failure) {
      const std::string name = plan.tape.ops[plan.steps[failure.step].op].name;
      TORCH_CHECK(attempt < kMostUncapturable, name, " cannot be captured: ", failure.error);
      Plan adjusted = plan;
      for (Step& step : adjusted.steps) step.on_host |= plan.tape.ops[step.op].name == name;
      reschedule(adjusted, kLanes);
      adjusted_plan_ = std::move(adjusted);
    }
  }
}

void Replayer::recapture(std::span<const Input> inputs) {
  patience_ = graph_runs_ >= kRunsThatRepayCapture ? 2 : patience_ * 4;
  misses_ = graph_runs_ = 0;
  try {
    Rehearsal reference(program_, inputs, [&](Frame& frame) { return program_.run(frame); });
    if (!reference.outcome().done()) return;
    reference.move_outputs_to_host();
    graph_ = checked_graph(parallel_, inputs, reference);
  } catch (const std::exception&) {
    patience_ *= 4;  // the old graph stays, and the steps serve the inputs that it does not accept
  }
}

}  // namespace respool
