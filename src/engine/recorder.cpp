#include "engine/recorder.h"

#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "engine/compat.h"
#include "engine/modes.h"
#include "engine/op_rules.h"
#include "engine/tape_writer.h"
#include "tape/names.h"

namespace respool {
namespace {

constexpr c10::DispatchKeySet kBelowRecorder(c10::DispatchKeySet::FULL_AFTER, compat::kRecorderKey);

thread_local Recorder::Impl* active = nullptr;

}  // namespace

class Recorder::Impl {
 public:
  Impl(std::span<const Input> inputs, std::function<Site()> locate) : writer(inputs), locate(std::move(locate)) {
    append_kernel_settings(settings_);
  }

  // Runs a step of the recording with the recorder out of the way. A failure becomes the refusal.
  template <typename Action>
  void attempt(Action&& action) {
    if (refusal) return;
    const Hidden hidden(*this);
    try {
      action();
    } catch (const Unrecordable& error) {
      refusal = {error.reason, error.advice, locate(), error.inherited};
    } catch (const std::exception& error) {
      refusal = {std::string("recording failed: ") + c10::GetExceptionString(error), "", locate()};
    }
  }

  void intercept(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    const auto run = [&] { handle.redispatchBoxed(keys & kBelowRecorder, &stack); };
    const auto casts_are_seen = no_autocast_cache_without_grad();
    if (reads_values_unseen(handle)) {
      attempt([&] { throw Unrecordable{std::string(base_name(handle)) + " reads a tensor's values on the host", ""}; });
    }
    // A named kernel is recorded as the ops that it calls.
    if (starts_with_one_of(handle.operator_name().name, {"profiler::", "respool::"})) return run();
    if (decomposes(handle, keys)) {
      if (std::exchange(in_composite_, true)) return run();
      const auto leave = c10::make_scope_exit([&] { in_composite_ = false; });
      writer.begin_composite();
      run();
      return attempt(
          [&] { writer.finish_composite(handle, torch::jit::last(stack, handle.schema().returns().size())); });
    }

    ++op_count;
    const auto arguments = torch::jit::last(stack, handle.schema().arguments().size());
    std::optional<TapeWriter::Pending> pending;
    attempt([&] {
      check_settings();
      if (base_name(handle) == "lift_fresh") return writer.add_literal(arguments[0].toTensor(), locate());
      pending = writer.begin(handle, arguments, locate());
    });
    try {
      const Hidden hidden(*this);
      run();
    } catch (...) {
      attempt([&] { throw Unrecordable{"it catches an error from " + std::string(base_name(handle)), ""}; });
      throw;
    }
    if (!pending) return;
    attempt([&] { writer.finish(std::move(*pending), torch::jit::last(stack, handle.schema().returns().size())); });
  }

  void hide(const std::function<void()>& action) {
    const Hidden hidden(*this);
    action();
  }

  TapeWriter writer;
  std::function<Site()> locate;
  std::optional<Refusal> refusal;
  int64_t op_count = 0;
  int depth = 0;  // of Hidden scopes
  std::optional<c10::impl::IncludeDispatchKeyGuard> included;
  at::CallbackHandle callback = 0;

 private:
  class Hidden {
   public:
    explicit Hidden(Impl& recorder) : recorder_(recorder) { ++recorder_.depth; }
    Hidden(const Hidden&) = delete;
    Hidden& operator=(const Hidden&) = delete;
    ~Hidden() { --recorder_.depth; }

   private:
    Impl& recorder_;
    c10::impl::ExcludeDispatchKeyGuard excluded_{compat::kRecorderKey};
  };

  void check_settings() {
    now_.clear();
    append_kernel_settings(now_);
    if (now_ == settings_) return;
    throw Unrecordable{"it changes a global setting of torch, such as TF32 or cuDNN, while it runs",
                       "Change the setting outside the model."};
  }

  std::vector<int64_t> settings_;
  std::vector<int64_t> now_;
  bool in_composite_ = false;
};

namespace {

void fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (active && active->depth == 0) return active->intercept(handle, keys, *stack);
  handle.redispatchBoxed(keys & kBelowRecorder, stack);  // a worker thread that inherited the key
}

// torch.tensor([t, t]) switches the recorder's key off, and then reads the tensors.
std::unique_ptr<at::ObserverContext> on_any_op(const at::RecordFunction& function) {
  if (active && active->depth == 0 && c10::impl::tls_is_dispatch_key_excluded(compat::kRecorderKey) &&
      std::string_view(function.name()) == "aten::_local_scalar_dense") {
    active->attempt([] {
      throw Unrecordable{"it builds a tensor from the values of other tensors", "Use torch.stack."};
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

Recorder::Recorder(std::span<const Input> inputs, std::function<Site()> locate)
    : impl_(std::make_unique<Impl>(inputs, std::move(locate))) {
  TORCH_CHECK(claim_key(), "another library has taken the dispatch key ", compat::kRecorderKey);
  impl_->callback =
      at::addThreadLocalCallback(at::RecordFunctionCallback(on_any_op).scopes({at::RecordScope::FUNCTION}));
  impl_->included.emplace(compat::kRecorderKey);
  active = impl_.get();
}

Recorder::~Recorder() { stop(); }

void Recorder::stop() {
  if (!impl_->included) return;
  active = nullptr;
  impl_->included.reset();
  at::removeCallback(impl_->callback);
}

void Recorder::look_away(bool is_away) { c10::impl::tls_set_dispatch_key_included(compat::kRecorderKey, !is_away); }

void Recorder::refuse(Refusal refusal) {
  if (!impl_->refusal) impl_->refusal = std::move(refusal);
}

const std::optional<Refusal>& Recorder::refusal() const { return impl_->refusal; }

void Recorder::note_read(const at::Tensor& tensor) {
  impl_->attempt([&] { impl_->writer.add_read(tensor, impl_->locate()); });
}

std::optional<size_t> Recorder::add_output(const at::Tensor& tensor) {
  std::optional<size_t> index;
  impl_->attempt([&] { index = impl_->writer.add_output(tensor); });
  return index;
}

int64_t Recorder::op_count() const { return impl_->op_count; }

bool Recorder::inside_op() const { return impl_->depth > 0; }

const Recording& Recorder::recording() const { return impl_->writer.recording(); }

Recording Recorder::take() { return impl_->writer.take(); }

bool Recorder::is_recording() { return active != nullptr; }

void Recorder::unseen(const std::function<void()>& action) { active ? active->hide(action) : action(); }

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
