#include "engine/record/recorder.h"

#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <algorithm>

#include "base/names.h"
#include "base/scoped.h"
#include "engine/aten/cached_casts.h"
#include "engine/aten/collectives.h"
#include "engine/aten/compat.h"
#include "engine/aten/modes.h"
#include "engine/aten/op_callbacks.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/private_generators.h"
#include "engine/aten/recording_pause.h"
#include "engine/aten/tensors.h"
#include "engine/aten/vouched_ops.h"
#include "engine/launch/op_backup.h"
#include "engine/record/mock_kernels.h"

namespace respool {
namespace {

constexpr c10::DispatchKeySet kBelowRecorder(c10::DispatchKeySet::FULL_AFTER, compat::kRecorderKey);

constexpr const char* kHasStrayed = "a second run of the same call has other ops";
constexpr const char* kWaitFirst = "Use the collective's result first, or call `wait()` on it.";

thread_local Recorder::Impl* active = nullptr;

}  // namespace

class Recorder::Impl {
 public:
  Impl(std::span<const Input> inputs, std::function<Site()> locate, const Recording* leader)
      : writer(inputs), locate(std::move(locate)), leader(leader) {
    append_kernel_settings(settings_);
  }

  // Runs a step of the recording with the recorder out of the way. A failure becomes the fallback reason.
  template <typename Action>
  void attempt(Action&& action) {
    if (fallback_reason) return;
    const RecordingPause pause;
    try {
      action();
    } catch (const FallbackReason& error) {
      fallback_reason = {error.reason, error.advice, locate(), error.inherited};
    } catch (const std::exception& error) {
      fallback_reason = {std::string("recording failed: ") + c10::GetExceptionString(error), "", locate()};
    }
  }

  void intercept(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    const auto run = [&] { handle.redispatchBoxed(keys & kBelowRecorder, &stack); };
    if (is_plain_view(handle, stack)) return run_view(handle, stack, run);
    if (reads_values_unseen(handle)) {
      attempt([&] {
        throw FallbackReason{std::string(base_name(handle)) + " reads a tensor's values on the host", ""};
      });
    }
    // A named kernel is recorded as the ops that it calls.
    if (starts_with_one_of(handle.operator_name().name, {"profiler::", "respool::"})) return run();
    if (is_wait_for_collective(handle) && !keys.has(c10::DispatchKey::Python)) return run_wait(stack, run);
    if (is_collective(handle) && !follows_python) attempt([&] { throw unknown_operator(handle); });
    if (is_casting_ && base_name(handle) == "_to_copy" && take_cached_cast(handle, stack)) return;
    const bool is_in_python = follows_python && is_left_to_python(handle, keys, stack);
    PythonOp op{handle, keys.has(c10::DispatchKey::Python)};
    const Scoped python(op_in_python, is_in_python ? &op : op_in_python);
    const bool is_composite = decomposes(handle, keys);
    if (!is_composite && !is_in_python) return record(handle, stack, run);
    if (is_in_python && (!is_composite || (!has_autocast_kernel(handle, keys) && has_only_python_kernels(handle)))) {
      run();
      if (!op.is_accounted_for) attempt([&] { throw unknown_operator(handle); });
      return;
    }

    // With its cache off, autocast shows each cast, also one that the cache holds.
    std::optional<AutocastCache> cache;
    if (has_autocast_kernel(handle, keys) && at::autocast::is_autocast_cache_enabled() &&
        !c10::GradMode::is_enabled()) {
      cache.emplace(false);
    }
    const Scoped casting(is_casting_, is_casting_ || cache.has_value());
    if (in_composite) return run();
    const Scoped composite(in_composite, true);
    writer.begin_composite();
    run();
    const auto results = torch::jit::last(stack, handle.schema().returns().size());
    attempt([&] { writer.finish_composite(handle, results); });
    if (on_results) attempt([&] { on_results(results); });
  }

  // Autograd would know of such an op, and of none that its Python calls. It also counts the writes to a subclass.
  static bool is_left_to_python(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                                const torch::jit::Stack& stack) {
    if (!keys.has(c10::DispatchKey::Python) &&
        (is_of_aten(handle) || is_vouched(handle.operator_name().name) || !has_only_python_kernels(handle)))
      return false;
    if (keys.has(c10::DispatchKey::Python) && handle.schema().is_mutable()) return false;
    const auto needs_grad = [](const c10::IValue& value) {
      return value.isTensor() && value.toTensor().requires_grad();
    };
    const auto any_needs_grad = [&](const c10::IValue& value) {
      return value.isList() ? std::ranges::any_of(value.toListRef(), needs_grad) : needs_grad(value);
    };
    return !c10::GradMode::is_enabled() ||
           std::ranges::none_of(torch::jit::last(stack, handle.schema().arguments().size()), any_needs_grad);
  }

  // Most ops are these. They leave nothing on the tape, and their results are looked at where they are used.
  static bool is_plain_view(const c10::OperatorHandle& handle, const torch::jit::Stack& stack) {
    if (!is_one_of(handle.operator_name().name,
                   {"aten::view", "aten::t", "aten::transpose", "aten::_unsafe_view", "aten::permute",
                    "aten::unsqueeze", "aten::expand", "aten::slice", "aten::select"})) {
      return false;
    }
    const RecordingPause pause;  // or asking about the storage would count as the model's raw access
    const c10::IValue& self = stack[stack.size() - handle.schema().arguments().size()];
    return self.isTensor() && !unsupported_kind(self.toTensor()) &&
           !(self.toTensor().requires_grad() && c10::GradMode::is_enabled());
  }

  void run_view(const c10::OperatorHandle& handle, torch::jit::Stack& stack, c10::function_ref<void()> run) {
    ++op_count;
    try {
      const RecordingPause pause;
      run();
    } catch (...) {
      note_error_from(handle);
      throw;
    }
    if (on_results) attempt([&] { on_results(torch::jit::last(stack, 1)); });
  }

  // It leaves nothing on the tape, since a plan waits for its collectives by itself.
  void run_wait(torch::jit::Stack& stack, c10::function_ref<void()> run) {
    attempt([&] {
      if (!writer.is_temporary(stack.back().toTensor()))
        throw FallbackReason{"it waits for a collective that was started before it", ""};
    });
    {
      const RecordingPause pause;
      run();
    }
    attempt([&] { collectives.waited(stack.back().toTensor()); });
  }

  void run_collective(const TapeWriter::Pending& pending, torch::jit::Stack& stack, c10::function_ref<void()> run) {
    collectives.begin(pending.op, pending.tensors);
    run();
    collectives.started(pending.op, pending.tensors,
                        torch::jit::last(stack, pending.call->handle.schema().returns().size()));
  }

  // Another library's operator may communicate too.
  void check_nothing_is_unfinished(const c10::OperatorHandle& handle) const {
    if (collectives.unfinished() && !is_of_aten(handle))
      throw FallbackReason{"it calls " + handle.operator_name().name + " before it has waited for a collective",
                           kWaitFirst};
  }

  void note_error_from(const c10::OperatorHandle& handle) {
    attempt([&] { throw FallbackReason{"it catches an error from " + std::string(base_name(handle)), ""}; });
  }

  void record(const c10::OperatorHandle& handle, torch::jit::Stack& stack, c10::function_ref<void()> run) {
    const auto as_in_a_replay = no_autocast_cache_without_grad();
    ++op_count;
    const auto arguments = torch::jit::last(stack, handle.schema().arguments().size());
    std::optional<TapeWriter::Pending> pending;
    const bool is_literal = base_name(handle) == "lift_fresh";
    attempt([&] {
      check_settings();
      check_nothing_is_unfinished(handle);
      if (is_literal) return writer.add_literal(arguments[0].toTensor(), locate());
      pending = writer.begin(handle, arguments, locate());
    });
    const size_t place = writer.size();
    bool is_mocked = false;
    try {
      const RecordingPause pause;
      is_mocked = leader && pending && next_of_leader() && mock_op(*next_of_leader(), leader->tape, *pending, stack);
      const bool is_safe = pending ? leader && !is_mocked && is_safe_to_run_in_mock(*pending) : is_literal;
      TORCH_CHECK(!leader || is_mocked || is_safe, kHasStrayed);
      if (!is_mocked) pending&& is_collective(handle) ? run_collective(*pending, stack, run) : run();
    } catch (...) {
      note_error_from(handle);
      throw;
    }
    const auto results = torch::jit::last(stack, handle.schema().returns().size());
    if (pending) attempt([&] { writer.finish(std::move(*pending), results); });
    if (leader && !is_mocked && writer.size() > place) attempt([] { throw FallbackReason{kHasStrayed, ""}; });
    if (on_results) attempt([&] { on_results(results); });
  }

  // Puts the cast from autocast's cache in place of the op's result. False if autocast would not cache it.
  bool take_cached_cast(const c10::OperatorHandle& handle, torch::jit::Stack& stack) {
    const auto arguments = torch::jit::last(stack, handle.schema().arguments().size());
    const c10::IValue& type = *argument(handle, arguments, "dtype");
    const at::Tensor weight = arguments[0].toTensor();
    at::Tensor cast;
    if (const RecordingPause pause; !type.isNone()) cast = cached_cast_of(weight, type.toScalarType());
    if (!cast.defined()) return false;
    // The call's own cache ends with it, so its casts are ops like any other, unless the cached one may be stale.
    if (!cache_outlives_call) {
      attempt([&] { writer.note_cacheable_cast(weight, locate()); });
      if (!fallback_reason) return false;
    }
    ++op_count;
    attempt([&] { writer.add_cached_cast(weight, type.toScalarType(), cast, locate()); });
    torch::jit::drop(stack, arguments.size());
    torch::jit::push(stack, std::move(cast));
    return true;
  }

  const Op* next_of_leader() const {
    return writer.size() < leader->tape.ops.size() ? &leader->tape.ops[writer.size()] : nullptr;
  }

  // A recording can start inside the pause of an op, such as a kernel in Python.
  bool is_paused() const { return RecordingPause::depth() > outer_pauses_; }

  TapeWriter writer;
  std::function<Site()> locate;
  const Recording* leader;
  at::Tensor last_read;
  std::function<void(c10::ArrayRef<c10::IValue>)> on_results;
  const bool cache_outlives_call = autocast_cache_outlives_call();
  bool in_composite = false;
  bool follows_python = false;
  CollectiveWatch collectives;
  PythonOp* op_in_python = nullptr;
  std::optional<FallbackReason> fallback_reason;
  int64_t op_count = 0;
  std::optional<c10::impl::IncludeDispatchKeyGuard> included;
  at::CallbackHandle callback = 0;

 private:
  void check_settings() {
    now_.clear();
    append_kernel_settings(now_);
    if (now_ == settings_) return;
    throw FallbackReason{"it changes a global setting of torch, such as TF32 or cuDNN, while it runs",
                         "Change the setting outside the model."};
  }

  const int outer_pauses_ = RecordingPause::depth();
  std::vector<int64_t> settings_;
  std::vector<int64_t> now_;
  bool is_casting_ = false;  // inside an autocast kernel whose casts would go to the cache
};

namespace {

void fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (PrivateGenerators* own = PrivateGenerators::current())
    return own->redispatch(handle, keys & kBelowRecorder, *stack);
  const auto pass_on = [&] {
    if (active && !active->is_paused()) return active->intercept(handle, keys, *stack);
    handle.redispatchBoxed(keys & kBelowRecorder, stack);  // also on a worker thread that inherited the key
  };
  OpBackup* backup = OpBackup::current();
  backup ? backup->run(handle, keys, *stack, pass_on) : pass_on();
}

// torch.tensor([t, t]) switches the recorder's key off, and then reads the tensors.
std::unique_ptr<at::ObserverContext> on_any_op(const at::RecordFunction& function) {
  // DTensor's dispatch is in C++ where it has met the op before, and enters no frame.
  if (active && !active->is_paused() && active->op_in_python && std::string_view(function.name()) == "PythonSubclass")
    c10::impl::tls_set_dispatch_key_excluded(compat::kRecorderKey, false);
  if (active && !active->is_paused() && c10::impl::tls_is_dispatch_key_excluded(compat::kRecorderKey) &&
      std::string_view(function.name()) == "aten::_local_scalar_dense") {
    active->attempt([] {
      throw FallbackReason{"it builds a tensor from the values of other tensors", "Use torch.stack."};
    });
  }
  return nullptr;
}

bool claim_key() {
  static const bool claimed = [] {
    if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(compat::kRecorderKey)) return false;
    static auto* const library =
        new torch::Library(torch::Library::IMPL, "_", compat::kRecorderKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
    return true;
  }();
  return claimed;
}

}  // namespace

Recorder::Recorder(std::span<const Input> inputs, std::function<Site()> locate, const Recording* leader, Source source)
    : impl_(std::make_unique<Impl>(inputs, std::move(locate), leader)) {
  TORCH_CHECK(claim_key(), "another library has taken the dispatch key ", compat::kRecorderKey);
  // It slows every op down, and a script's calls have all been through it.
  if (source == Source::Model && !leader) {
    impl_->callback = add_thread_callback(at::RecordFunctionCallback(on_any_op).scopes({at::RecordScope::FUNCTION}));
  }
  impl_->included.emplace(compat::kRecorderKey);
  active = impl_.get();
}

Recorder::~Recorder() { stop(); }

void Recorder::stop() {
  if (!impl_->included) return;
  active = nullptr;
  impl_->included.reset();
  if (impl_->callback != 0) remove_callback(impl_->callback);
  if (const std::optional<Site> site = impl_->collectives.unfinished())
    refuse({"it returns before it has waited for a collective", kWaitFirst, *site});
}

void Recorder::look_away(bool is_away) { c10::impl::tls_set_dispatch_key_included(compat::kRecorderKey, !is_away); }

void Recorder::refuse(FallbackReason fallback_reason) {
  if (!impl_->fallback_reason) impl_->fallback_reason = std::move(fallback_reason);
}

const std::optional<FallbackReason>& Recorder::fallback_reason() const { return impl_->fallback_reason; }

void Recorder::note_read(const at::Tensor& tensor) {
  impl_->attempt([&] {
    if (impl_->leader) {
      const Op* recorded = impl_->next_of_leader();
      impl_->last_read = recorded ? aten_call(*recorded).contents : at::Tensor();
      if (!impl_->last_read.defined()) throw FallbackReason{kHasStrayed, ""};
    }
    impl_->writer.add_read(tensor, impl_->last_read, impl_->locate());
  });
}

bool Recorder::is_mock() const { return impl_->leader != nullptr; }

at::Tensor Recorder::last_read() const { return impl_->last_read; }

std::optional<View> Recorder::find(const at::Tensor& tensor) {
  std::optional<View> view;
  impl_->attempt([&] { view = impl_->writer.find(tensor); });
  return view;
}

bool Recorder::is_temporary(const at::Tensor& tensor) {
  bool is_it = false;
  impl_->attempt([&] { is_it = !unsupported_kind(tensor) && impl_->writer.is_temporary(tensor); });
  return is_it;
}

size_t Recorder::tape_size() const { return impl_->writer.size(); }

bool Recorder::has_reshaped_older() const { return impl_->writer.has_reshaped_older(); }

std::optional<size_t> Recorder::add_output(const at::Tensor& tensor) {
  std::optional<size_t> index;
  impl_->attempt([&] { index = impl_->writer.add_output(tensor); });
  return index;
}

int64_t Recorder::op_count() const { return impl_->op_count; }

bool Recorder::inside_op() const { return impl_->is_paused(); }

bool Recorder::inside_composite_op() const { return impl_->in_composite; }

bool Recorder::shares_autocast_cache() const { return impl_->cache_outlives_call; }

void Recorder::log_collectives(CollectiveLog& log) { impl_->collectives.use_log(log); }

void Recorder::follow_into_python() { impl_->follows_python = true; }

// Torch switches off every key above Python's before it calls a subclass, and puts them back afterwards.
void Recorder::enter_python() {
  if (impl_->op_in_python) c10::impl::tls_set_dispatch_key_excluded(compat::kRecorderKey, false);
}

Recorder::PythonOp* Recorder::op_in_python() const { return impl_->op_in_python; }

void Recorder::watch_results(std::function<void(c10::ArrayRef<c10::IValue>)> watcher) {
  impl_->on_results = std::move(watcher);
}

const Recording& Recorder::recording() const { return impl_->writer.recording(); }

Recording Recorder::take() { return impl_->writer.take(); }

bool Recorder::is_recording() { return active != nullptr; }

bool Recorder::is_taking_ops() { return active && !active->is_paused() && !active->fallback_reason; }

void Recorder::refuse_on_thread(const std::string& reason) {
  if (active) active->attempt([&] { throw FallbackReason{reason, ""}; });
}

bool Recorder::is_mocking() { return active && active->leader; }

std::optional<std::string> Recorder::self_test() {
  try {
    // The caller may be under any mode; the test runs under none.
    const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set, c10::default_excluded_set);
    for (const bool inference : {false, true}) {
      const c10::InferenceMode mode(inference);
      Recorder recorder({}, [] { return Site{}; });
      const at::Tensor x = at::ones({2, 2}, at::kFloat);
      at::linear(x, x).add_(x);
      recorder.stop();
      std::string seen;
      for (const Op& op : recorder.take().tape.ops) seen += op.name + " ";
      if (seen != "ones mm add_.Tensor ") return "a test recording gave the ops \"" + seen + "\"";
    }
  } catch (const c10::Error& error) {
    return error.msg();
  }
  return std::nullopt;
}

}  // namespace respool
