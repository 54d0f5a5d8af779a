#include "engine/replay/replayer.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "engine/aten/tensors.h"
#include "engine/lower/verdicts.h"
#include "engine/replay/capture_trial.h"
#include "engine/replay/captured_program.h"
#include "engine/replay/dry_run.h"
#include "engine/weights/paged_storage.h"
#include "tuning/graph_choice.h"

namespace respool {
namespace {

constexpr const char* kGraphDiffers = "the graph gave other bits than its steps";
constexpr int kMaxUncapturable = 4;
constexpr int64_t kRunsThatRepayCapture = 32;
// Where the host keeps up with the device, a graph saves a few parts in a hundred.
constexpr int64_t kRunsThatRepayTiming = 256;
// Before a pool takes the place of eager's activations, the allocator's cache of those is dropped. That is slow, so
// it is left out for the small plans of which a model can have hundreds.
constexpr int64_t kLargeScratch = 1 << 20;

// The work of a plan, for remembering on how many streams its graph was fastest. The ways are often so close that
// timing them again could choose otherwise, and a profile would then not show what its model runs.
std::string question_about_streams(const Plan& plan) {
  std::string text;
  for (const Step& step : plan.steps) {
    const Op& op = plan.tape.ops[step.op];
    text += op.name;
    for (const View& view : op.args) text += c10::str(int{view.item_size}, c10::IntArrayRef(view.sizes));
  }
  return c10::str("streams ", plan.steps.size(), ' ', std::hash<std::string>()(text));
}

}  // namespace

Replayer::Replayer(Program program, std::span<const Input> inputs, std::shared_ptr<MemoryPools> pools,
                   std::shared_ptr<DeviceBudget> device_budget, Pace pace)
    : device_budget_(std::move(device_budget)),
      program_(std::move(program)),
      pools_(std::move(pools)),
      pace_(pace),
      runs_before_tuning_(pace == Pace::AtOnce ? 0 : kRunsThatRepayTiming) {
  if (const int64_t backup = device_budget_ ? program_.backup_bytes() : 0)
    room_to_undo_ = peak_scratch(program_.plan()) + backup;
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

// A dry run keeps its results and its copies of the state while the call runs again.
bool Replayer::make_room_for_dry_run() const {
  if (!device_budget_) return true;
  const Plan& plan = program_.plan();
  int64_t kept = 0;
  for (const Buffer& buffer : plan.tape.buffers) kept += buffer.escapes ? buffer.bytes : 0;
  for (BufferId b : program_.changed_buffers()) kept += plan.tape.buffers[b].bytes;
  return device_budget_->budget().make_room(peak_scratch(plan), kept + kept / 8);
}

Plan Replayer::plan_to_capture() const {
  Plan plan = program_.plan();
  bool changed = false;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const std::vector<BufferId>& weights = program_.paged_weights(i);
    const bool streams =
        std::any_of(weights.begin(), weights.end(), [&](BufferId b) { return !home_of(program_.sources()[b]); });
    const Op& op = plan.tape.ops[plan.steps[i].op];
    const bool is_untried = op.traits.foreign && device_budget_;  // a budget has no room for its trial
    if (!streams && !is_untried && std::ranges::count(uncapturable_, op.name) == 0) continue;
    plan.steps[i].on_host = changed = true;
  }
  if (changed) reschedule(plan, kMaxStreams);
  return plan;
}

// The pool's memory is taken from the weights, which is worth it only while few steps wait for an upload.
bool Replayer::budget_allows_graph() {
  if (!device_budget_) return true;
  const std::vector<Step> steps = plan_to_capture().steps;
  const auto on_host = std::count_if(steps.begin(), steps.end(), [](const Step& step) { return step.on_host; });
  claim_ = on_host * 4 <= std::ssize(steps) ? device_budget_->budget().claim_for_graphs() : nullptr;
  return claim_ != nullptr;
}

Outcome Replayer::run(Frame& frame) {
  if (Outcome outcome = program_.add_cached_casts(frame); !outcome.done()) return outcome;
  if (room_to_undo_ > 0 && !uses_graph_) device_budget_->budget().expect(room_to_undo_);
  const std::vector<Device>& devices = program_.accelerators();
  if (devices.size() != 1 || !devices[0].is_cuda() || (is_tuned_ && !uses_graph_)) return program_.run(frame);
  if (runs_before_tuning_ > 0) return run_untuned(frame);

  const c10::DeviceGuard guard(torch_device(devices[0]));
  cuda::use_device(devices[0].index);
  std::unique_lock lock(CaptureStreams::of(devices[0]).mutex);
  if (!is_tuned_) {
    if (Outcome outcome = tune(frame); !outcome.done()) return outcome;
  }
  if (graph_ && !graph_->accepts(frame.inputs()) && ++misses_ >= patience_) recapture(frame);
  if (graph_ && graph_->accepts(frame.inputs())) {
    misses_ = 0;
    ++graph_runs_;
    return graph_->run(frame);
  }
  note_addresses(frame.inputs());
  lock.unlock();
  return program_.run(frame);
}

bool Replayer::launch_whole(Frame& frame) {
  if (!uses_graph_) return false;
  const Device device = program_.accelerators()[0];
  const c10::DeviceGuard guard(torch_device(device));
  cuda::use_device(device.index);
  const std::lock_guard lock(CaptureStreams::of(device).mutex);
  if (!graph_ || graph_->has_host_steps() || !graph_->accepts(frame.inputs())) return false;
  misses_ = 0;
  ++graph_runs_;
  return graph_->run(frame).done();
}

// A graph saves little unless the device waits for the host, which the first run shows.
Outcome Replayer::run_untuned(Frame& frame) {
  constexpr double kHostShare = 0.75;
  if (runs_before_tuning_-- < kRunsThatRepayTiming) return program_.run(frame);
  program_.wait();
  const Stopwatch watch;
  Outcome outcome = program_.run(frame);
  const double on_host = watch.microseconds();
  program_.wait();
  const double total = watch.microseconds();
  if (!outcome.done()) {
    runs_before_tuning_ = kRunsThatRepayTiming;
    return outcome;
  }
  device_time_ = total;
  if (on_host <= kHostShare * total) return outcome;
  if (pace_ == Pace::Untimed && !program_.has_effects()) capture_untimed(frame);
  runs_before_tuning_ = 0;
  return outcome;
}

void Replayer::capture_untimed(Frame& done) {
  const Device device = program_.accelerators()[0];
  const c10::DeviceGuard guard(torch_device(device));
  cuda::use_device(device.index);
  const std::lock_guard lock(CaptureStreams::of(device).mutex);
  if (is_tuned_) return;
  try {
    if (GraphChoice(0, {.steps = program_.plan().steps.size(), .graph_is_sure = true}).is_worth_capturing()) {
      std::unique_ptr<CapturedProgram> graph = capture(false, done, inputs_to_read_in_place(done.inputs()));
      Frame again = done.blank();
      TORCH_CHECK(graph->run(again).done() && all_same_bits(program_.new_outputs(done), program_.new_outputs(again)),
                  kGraphDiffers);
      graph_ = std::move(graph);
    }
  } catch (const std::exception& error) {
    graph_problem_ = summary_of(error);
  }
  uses_graph_ = graph_ != nullptr;
  if (uses_graph_) device_time_ = 1;  // unknown, so the host's time stands for it
  is_tuned_ = true;
}

Outcome Replayer::tune(const Frame& real) {
  double best = 0;
  try {
    if (!make_room_for_dry_run()) {
      is_tuned_ = true;
      return {};
    }
    DryRun reference(program_, real.inputs());
    if (const Outcome& outcome = reference.run(); !outcome.done()) return outcome;
    reference.move_results_to_host();
    best = reference.time([&](Frame& frame) { return program_.run(frame); });
    best = choose_graph(real, reference, best);
  } catch (const std::exception& error) {
    if (best == 0) return {Outcome::Kind::Failed, {}, summary_of(error)};
    graph_problem_ = summary_of(error);
  }
  uses_graph_ = graph_ != nullptr;
  if (!graph_) claim_.reset();
  device_time_ = best;
  is_tuned_ = true;
  return {};
}

// Returns the time of the fastest way.
double Replayer::choose_graph(const Frame& real, DryRun& reference, double time_of_steps) {
  const Plan& plan = program_.plan();
  const Device device = program_.accelerators()[0];
  const std::string question = question_about_streams(plan);
  const std::optional<int> earlier = device_budget_ ? std::nullopt : find_verdict(device, question);
  GraphChoice choice(time_of_steps, {.steps = plan.steps.size(),
                                     .graph_is_sure = earlier.has_value() || is_launch_bound(plan),
                                     .has_budget = device_budget_ != nullptr});
  if (!choice.is_worth_capturing() || !budget_allows_graph()) return time_of_steps;
  if (peak_scratch(plan) > kLargeScratch) pools_->empty_cache();
  const bool branches = streams_used(plan.parallel) > 1 && !device_budget_;  // each stream has a workspace
  const std::optional<int> known = branches ? earlier : 0;
  std::unique_ptr<CapturedProgram> fastest;
  for (const bool parallel : {false, true}) {
    if (known && parallel != (*known != 0)) continue;
    std::unique_ptr<CapturedProgram> graph = checked_graph(parallel, real, reference);
    if (!choice.offer(reference.time([&](Frame& frame) { return graph->run(frame); }))) continue;
    fastest = std::move(graph);
    parallel_ = parallel;
  }
  if (fastest) keep(std::move(fastest), real);
  if (graph_ && !device_budget_ && !earlier) keep_verdict(device, question, parallel_);
  return choice.best_time();
}

std::vector<bool> Replayer::inputs_to_read_in_place(std::span<const Input> inputs) const {
  const std::vector<BufferId>& changed = program_.changed_buffers();
  std::vector<bool> in_place;
  for (BufferId b = 0; b < std::ssize(inputs); ++b) {
    // A growing cache moves with each token, and is only by chance where it was when its size last came.
    const bool is_cheap_to_copy = pace_ == Pace::Untimed && inputs[b].bytes <= kLargeScratch;
    const bool is_kept =
        (inputs[b].in_object && !is_cheap_to_copy) || std::count(changed.begin(), changed.end(), b) > 0;
    // Before the first run, nothing is known of where autocast's casts lie.
    in_place.push_back(is_kept && (b >= std::ssize(last_addresses_) || inputs[b].address() == last_addresses_[b]));
  }
  return in_place;
}

std::unique_ptr<CapturedProgram> Replayer::capture(bool parallel, const Frame& memory,
                                                   const std::vector<bool>& in_place) {
  if (!device_budget_ && !has_tried_operators_)
    uncapturable_ = uncapturable_operators(program_, memory.inputs(), *pools_);
  has_tried_operators_ = true;
  for (int attempt = 0;; ++attempt) {
    const Plan plan = plan_to_capture();
    try {
      return std::make_unique<CapturedProgram>(program_, plan, parallel ? plan.parallel : plan.serial, memory, in_place,
                                               *pools_);
    } catch (const Uncapturable& failure) {
      const std::string name = plan.tape.ops[plan.steps[failure.step].op].name;
      TORCH_CHECK(attempt < kMaxUncapturable, name, " cannot be captured: ", failure.error);
      uncapturable_.push_back(name);
    }
  }
}

std::unique_ptr<CapturedProgram> Replayer::checked_graph(bool parallel, const Frame& real, DryRun& reference) {
  std::unique_ptr<CapturedProgram> graph =
      capture(parallel, reference.new_frame(), inputs_to_read_in_place(real.inputs()));
  TORCH_CHECK(reference.is_repeated_by([&](Frame& frame) { return graph->run(frame); }), kGraphDiffers);
  return graph;
}

// A graph holds addresses, and the checked one writes to a dry run's copies.
void Replayer::keep(std::unique_ptr<CapturedProgram> checked, const Frame& real) {
  graph_ = program_.changed_buffers().empty() ? std::move(checked)
                                              : capture(parallel_, real, inputs_to_read_in_place(real.inputs()));
}

void Replayer::recapture(const Frame& real) {
  patience_ = graph_runs_ >= kRunsThatRepayCapture ? 2 : patience_ * 4;
  misses_ = graph_runs_ = 0;
  try {
    if (!make_room_for_dry_run() || !budget_allows_graph()) {
      graph_.reset();
      claim_.reset();
      uses_graph_ = false;
      return;
    }
    DryRun reference(program_, real.inputs());
    if (!reference.run().done()) return;
    reference.move_results_to_host();
    keep(checked_graph(parallel_, real, reference), real);
  } catch (const std::exception&) {
    patience_ *= 4;  // the old graph stays, and the steps serve the inputs that it does not accept
  }
}

}  // namespace respool
