#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <respool/accelerated.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>

#include "bindings/libtorch/allocator_pools.h"
#include "bindings/libtorch/raw_access_watch.h"
#include "bindings/libtorch/tensor_call.h"
#include "engine/dry_run.h"
#include "engine/recorder.h"
#include "engine/replayer.h"
#include "engine/tensors.h"
#include "plan/backoff.h"
#include "stream/forks.h"

namespace respool {
namespace {

constexpr size_t kMostKinds = 8;  // of recordings, and of plans

// A kind of call that has been recorded once.
struct FirstRecording {
  std::vector<int64_t> key;
  Recording recording;
};

struct KeyedPlan {
  std::vector<int64_t> key;
  std::vector<std::optional<size_t>> results;  // the program's output for each; none for an undefined tensor
  int64_t ops = 0;
  std::optional<Replayer> replayer;
  std::atomic<bool> is_trusted = false;

  Tensors results_in(Frame& frame) const {
    Tensors tensors;
    tensors.reserve(results.size());
    for (const auto& output : results) {
      tensors.push_back(output ? frame.tensor(replayer->program().outputs()[*output]) : at::Tensor());
    }
    return tensors;
  }
};

bool same_results(const Tensors& ours, const Tensors& theirs) {
  const c10::NoGradGuard no_grad;
  return std::ranges::equal(ours, theirs, [](const at::Tensor& a, const at::Tensor& b) {
    if (!a.defined() || !b.defined()) return a.defined() == b.defined();
    return a.options().type_equal(b.options()) && a.sizes() == b.sizes() && a.strides() == b.strides() &&
           same_bits(a, b);
  });
}

// Tensors and generators that no guard leads to could be exchanged unnoticed.
void check_guarded(const Recording& recording, const Tensors& state) {
  std::set<const c10::StorageImpl*> storages;
  for (const at::Tensor& tensor : state) {
    if (tensor.defined()) storages.insert(tensor.storage().unsafeGetStorageImpl());
  }
  for (size_t b = 0; b < recording.sources.size(); ++b) {
    if (recording.tape.buffers[b].kind == Buffer::Kind::State &&
        !storages.contains(recording.sources[b].state._unsafe_get_target())) {
      throw Refusal{"it uses a tensor that is neither an argument nor in its guards' state", "", {}};
    }
  }
  if (!recording.given_generators.empty()) throw Refusal{"it draws from a generator of its own", "", {}};
}

// Autograd finds out from these counters that a tensor which it saved has been overwritten.
void bump_written(const Program& program, std::span<const Input> inputs, const Tensors& tensors) {
  for (BufferId b : program.changed_buffers()) {
    const c10::StorageImpl* written = b < std::ssize(inputs) ? inputs[b].storage.unsafeGetStorageImpl()
                                                             : program.sources()[b].state._unsafe_get_target();
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined() && !tensor.is_inference() && tensor.storage().unsafeGetStorageImpl() == written) {
        tensor.unsafeGetTensorImpl()->bump_version();
      }
    }
  }
}

}  // namespace

class Accelerated::Impl {
 public:
  Impl(Function function, Guards guards) : function_(std::move(function)), guards_(std::move(guards)) {
    TORCH_CHECK_VALUE(function_, "respool::Accelerated needs a function, but was given an empty one");
  }

  Tensors call(const Tensors& arguments) {
    if (Recorder::is_recording()) return function_(arguments);  // its ops belong to the caller's plan
    const Call call = describe(arguments);
    std::unique_lock lock(mutex_);
    ++calls_;
    const bool is_resting = backoff_.tick();
    const std::vector<std::shared_ptr<KeyedPlan>> plans = plans_;
    if (call.tensors.objection) reason_ = *call.tensors.objection;
    lock.unlock();
    if (call.tensors.objection) return function_(arguments);

    const auto fits = [&](const KeyedPlan& plan) {
      return plan.key == call.tensors.key && !plan.replayer->program().has_hidden_aliases(call.tensors.inputs);
    };
    for (const auto& plan : plans) {
      if (!plan->is_trusted || !fits(*plan)) continue;
      if (std::optional<Tensors> results = replay(plan, call)) return std::move(*results);
    }
    if (is_resting || !start_preparing()) return function_(arguments);
    const auto done = c10::make_scope_exit([&] { preparer_ = 0; });
    for (const auto& plan : plans) {
      if (plan->is_trusted || !fits(*plan)) continue;
      if (std::optional<Tensors> results = verify(plan, call)) return std::move(*results);
    }
    return record(call);
  }

  Explanation explain() const {
    const std::lock_guard lock(mutex_);
    const auto is_trusted = [](const auto& plan) { return plan->is_trusted.load(); };
    Explanation told{calls_, replayed_calls_, std::ranges::count_if(plans_, is_trusted)};
    told.reason = reason_;
    const auto last = std::ranges::find_if(plans_, is_trusted);
    if (last == plans_.end()) return told;
    const Replayer& replayer = *(*last)->replayer;
    const std::vector<Step>& steps = replayer.program().plan().steps;
    told.ops = (*last)->ops;
    told.steps = std::ssize(steps);
    told.fused_kernels = std::ranges::count_if(steps, [](const Step& step) { return step.kernel.has_value(); });
    told.uses_graph = replayer.uses_graph();
    if (told.reason.empty()) told.reason = replayer.program().fusion_problem();
    if (told.reason.empty() && replayer.device_time() > 0) told.reason = replayer.graph_problem();
    return told;
  }

 private:
  struct Call {
    const Tensors& arguments;
    Tensors state;
    TensorCall tensors;
  };

  bool start_preparing() {
    stream::ThreadId other = preparer_;
    if (other != 0 && !stream::is_left_behind(other)) return false;
    if (!preparer_.compare_exchange_strong(other, stream::this_thread())) return false;
    // A fork may have come in the middle of a change to the list, so that is left as it is.
    if (other != 0) std::construct_at(&recordings_);
    return true;
  }

  Call describe(const Tensors& arguments) const {
    Tensors state = guards_.state ? guards_.state() : Tensors();
    TensorCall tensors(arguments, state, guards_.key ? guards_.key() : std::vector<int64_t>());
    return {arguments, std::move(state), std::move(tensors)};
  }

  void check_unchanged(const Call& call) const {
    if (describe(call.arguments).tensors.key == call.tensors.key) return;
    throw Refusal{"it changes its guards, torch's modes or the layout of an argument", "", {}};
  }

  // Nothing if a host read gave another value than was recorded.
  std::optional<Tensors> replay(const std::shared_ptr<KeyedPlan>& plan, const Call& call) {
    const Program& program = plan->replayer->program();
    bump_written(program, call.tensors.inputs, call.arguments);
    bump_written(program, call.tensors.inputs, call.state);
    Frame frame = program.frame(call.tensors.inputs);
    const Outcome outcome = plan->replayer->run(frame);
    if (outcome.kind == Outcome::Kind::Diverged) return std::nullopt;
    if (!outcome.done()) return take_over(plan, call, outcome.error);
    const std::lock_guard lock(mutex_);
    ++replayed_calls_;
    backoff_.replayed();
    reason_.clear();
    const auto place = std::ranges::find(plans_, plan);
    if (place != plans_.end()) std::rotate(plans_.begin(), place, place + 1);
    return plan->results_in(frame);
  }

  // If the fault is the call's, the function throws now, and the plan stays.
  Tensors take_over(const std::shared_ptr<KeyedPlan>& plan, const Call& call, const std::string& error) {
    Tensors results = function_(call.arguments);
    drop(plan, "its plan failed: " + error);
    return results;
  }

  std::optional<Tensors> verify(const std::shared_ptr<KeyedPlan>& plan, const Call& call) {
    const Program& program = plan->replayer->program();
    std::optional<DryRun> dry_run;
    Outcome outcome;
    try {
      outcome = dry_run.emplace(program, call.tensors.inputs).outcome();
    } catch (const std::exception& error) {
      outcome = {Outcome::Kind::Failed, {}, summary_of(error)};
    }
    if (outcome.kind == Outcome::Kind::Diverged) return std::nullopt;
    if (!outcome.done()) return take_over(plan, call, outcome.error);
    Tensors results = function_(call.arguments);
    try {
      check_unchanged(call);
      plan->is_trusted = same_results(plan->results_in(dry_run->results()), results) && dry_run->matches_real_state();
      if (!plan->is_trusted) drop(plan, "a replay gave other bits than the function");
    } catch (const Refusal& refusal) {
      drop(plan, refusal.reason);
    } catch (const c10::Error& error) {
      drop(plan, "checking its plan failed: " + summary_of(error));
    }
    return results;
  }

  Tensors record(const Call& call) {
    Recorder recorder(call.tensors.inputs, [] { return Site{}; });
    Tensors results = [&] {
      RawAccessWatch watch(recorder);
      for (const at::Tensor& tensor : call.arguments) watch.add(tensor);
      for (const at::Tensor& tensor : call.state) watch.add(tensor);
      return function_(call.arguments);
    }();
    recorder.stop();
    try {
      consider(call, recorder, results);
    } catch (const Refusal& refusal) {
      strike(refusal.reason, Backoff::kRefusal);
    } catch (const std::exception& error) {
      strike("planning failed: " + summary_of(error), Backoff::kRefusal);
    }
    return results;
  }

  void consider(const Call& call, Recorder& recorder, const Tensors& results) {
    auto plan = std::make_shared<KeyedPlan>();
    for (const at::Tensor& result : results) {
      plan->results.push_back(result.defined() ? recorder.add_output(result) : std::nullopt);
    }
    if (const auto& refusal = recorder.refusal()) throw Refusal(*refusal);
    check_unchanged(call);
    check_guarded(recorder.recording(), call.state);
    const auto twin = std::ranges::find_if(recordings_, [&](const FirstRecording& first) {
      return first.key == call.tensors.key && !difference(first.recording, recorder.recording());
    });
    if (twin == recordings_.end()) {
      if (recordings_.size() == kMostKinds) recordings_.erase(recordings_.begin());
      recordings_.push_back({call.tensors.key, recorder.take()});
      return strike("its arguments, its guards or its ops keep changing", Backoff::kMiss);
    }
    recordings_.erase(twin);
    plan->key = call.tensors.key;
    plan->ops = recorder.op_count();
    plan->replayer.emplace(recorder.take(), call.tensors.inputs, PlanOptions{}, pools_);
    if (plan->replayer->program().has_hidden_aliases(call.tensors.inputs)) {
      throw Refusal{"it writes in place, and two of its storages share memory", "", {}};
    }
    const std::lock_guard lock(mutex_);
    plans_.insert(plans_.begin(), std::move(plan));
    if (plans_.size() > kMostKinds) plans_.pop_back();
  }

  void drop(const std::shared_ptr<KeyedPlan>& plan, std::string reason) {
    strike(std::move(reason), Backoff::kRefusal);
    const std::lock_guard lock(mutex_);
    std::erase(plans_, plan);
  }

  void strike(std::string reason, int cost) {
    const std::lock_guard lock(mutex_);
    if (backoff_.strike(cost) || cost >= Backoff::kRefusal) reason_ = std::move(reason);
  }

  const Function function_;
  const Guards guards_;
  const std::shared_ptr<MemoryPools> pools_ = make_allocator_pools();

  std::atomic<stream::ThreadId> preparer_ = 0;  // the thread that is recording or verifying
  std::vector<FirstRecording> recordings_;  // that thread's; the oldest first

  mutable stream::ForkSafeMutex mutex_;                       // for the rest
  std::vector<std::shared_ptr<KeyedPlan>> plans_;  // the most recently used first
  Backoff backoff_;
  std::string reason_;
  int64_t calls_ = 0;
  int64_t replayed_calls_ = 0;
};

Accelerated::Accelerated(Function function, Guards guards)
    : impl_(std::make_unique<Impl>(std::move(function), std::move(guards))) {}
Accelerated::Accelerated(Accelerated&&) noexcept = default;
Accelerated& Accelerated::operator=(Accelerated&&) noexcept = default;
Accelerated::~Accelerated() = default;

Tensors Accelerated::operator()(const Tensors& arguments) const { return impl_->call(arguments); }

Accelerated::Explanation Accelerated::explain() const { return impl_->explain(); }

}  // namespace respool
