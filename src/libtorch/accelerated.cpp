#include <c10/util/ScopeExit.h>
#include <respool/accelerated.h>

#include <mutex>

#include "engine/replay/plan_cache.h"
#include "libtorch/allocator_pools.h"
#include "libtorch/function_plan.h"
#include "libtorch/raw_access_watch.h"

namespace respool {

class Accelerated::Impl {
 public:
  Impl(Function function, Guards guards) : function_(std::move(function)), guards_(std::move(guards)) {
    TORCH_CHECK_VALUE(function_, "respool::Accelerated needs a function, but was given an empty one");
  }

  Tensors call(const Tensors& arguments) {
    if (Recorder::is_recording()) return function_(arguments);  // its ops belong to the caller's plan
    const Stopwatch clock;
    const Tensors state = current_state();
    const TensorCall tensors(arguments, state, current_numbers());
    Call call(*this, arguments, state, tensors, clock);

    const std::lock_guard lock(mutex_);
    ++plans_.stats.calls;
    plans_.stats.last_replayed = false;
    const bool in_cooldown = plans_.backoff().tick();
    if (tensors.fallback_reason) {
      call.fall_back({*tensors.fallback_reason, "", {}}, false);
      call.run_eagerly();
    } else if (!plans_.serve(call, !in_cooldown)) {
      in_cooldown || plans_.is_warming_up() ? call.run_eagerly() : record(call);
    }
    return std::move(call.results);
  }

  Explanation explain() const {
    const std::lock_guard lock(mutex_);
    const RegionStats& region = plans_.stats;
    const auto is_verified = [](const auto& plan) { return plan->is_verified(); };
    Explanation told{region.calls, region.replayed_calls, std::ranges::count_if(plans_.plans(), is_verified)};
    if (region.reason && !region.last_replayed) told.reason = region.reason->reason;
    const auto last = std::ranges::find_if(plans_.plans(), is_verified);
    if (last == plans_.plans().end()) return told;
    const PlanStats plan = (*last)->stats();
    told.ops = plan.ops;
    told.steps = plan.steps;
    for (const PlanStats::FusedKernel& kernel : plan.kernels) told.fused_kernels += kernel.launches;
    told.uses_graph = plan.uses_graph;
    if (told.reason.empty()) told.reason = plan.fusion_problem.empty() ? plan.graph_problem : plan.fusion_problem;
    return told;
  }

 private:
  // None of the user's code runs under the mutex.
  class Call final : public FunctionCall {
   public:
    Call(Impl& owner, const Tensors& arguments, const Tensors& state, const TensorCall& tensors, const Stopwatch& clock)
        : FunctionCall(arguments, state, tensors, clock), owner_(owner) {}

    void run_eagerly() override {
      unlocked([&] { results = owner_.function_(arguments); });
    }

    void unlocked(c10::function_ref<void()> work) override {
      owner_.mutex_.unlock();
      const auto lock_again = c10::make_scope_exit([&] { owner_.mutex_.lock(); });
      work();
    }

    void fall_back(FallbackReason reason, bool) override { owner_.plans_.stats.reason = std::move(reason); }

    void check_unchanged() override {
      unlocked([&] {
        if (TensorCall(arguments, owner_.current_state(), owner_.current_numbers()).key == key()) return;
        throw FallbackReason{"it changes its guards, torch's modes or the layout of an argument", "", {}};
      });
    }

   private:
    Impl& owner_;
  };

  Tensors current_state() const { return guards_.state ? guards_.state() : Tensors(); }
  std::vector<int64_t> current_numbers() const { return guards_.key ? guards_.key() : std::vector<int64_t>(); }

  void record(Call& call) {
    const auto warm_up = plans_.start_warm_up();
    Recorder recorder(call.inputs, [] { return Site{}; });
    {
      RawAccessWatch watch(recorder);
      for (const at::Tensor& tensor : call.arguments) watch.add(tensor);
      for (const at::Tensor& tensor : call.state) watch.add(tensor);
      call.run_eagerly();
    }
    recorder.stop();
    try {
      add_recording(call, recorder);
    } catch (FallbackReason& fallback_reason) {
      plans_.penalize(call, std::move(fallback_reason), Backoff::kFallback);
    }
  }

  void add_recording(Call& call, Recorder& recorder) {
    FunctionPlan::Results results = FunctionPlan::finish_recording(call, recorder);
    const FallbackReason miss{"its arguments, its guards or its ops keep changing", "", {}};
    std::optional<Site> differs_at;
    if (const auto* repeated = plans_.find_repeated(call.key(), recorder.recording(), differs_at)) {
      plans_.add_plan(call, std::make_shared<FunctionPlan>(call, recorder, std::move(results), pools_), *repeated,
                      miss);
    } else {
      plans_.add_first_recording(call, recorder.take(), {}, miss);
    }
  }

  const Function function_;
  const Guards guards_;
  const std::shared_ptr<MemoryPools> pools_ = make_allocator_pools();
  mutable ForkSafeMutex mutex_;
  PlanCache<FunctionPlan> plans_;
};

Accelerated::Accelerated(Function function, Guards guards)
    : impl_(std::make_unique<Impl>(std::move(function), std::move(guards))) {}
Accelerated::Accelerated(Accelerated&&) noexcept = default;
Accelerated& Accelerated::operator=(Accelerated&&) noexcept = default;
Accelerated::~Accelerated() = default;

Tensors Accelerated::operator()(const Tensors& arguments) const { return impl_->call(arguments); }

Accelerated::Explanation Accelerated::explain() const { return impl_->explain(); }

}  // namespace respool
