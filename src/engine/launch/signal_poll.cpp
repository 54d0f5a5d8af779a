#include "engine/launch/signal_poll.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <functional>
#include <limits>

#include "base/scoped.h"
#include "engine/aten/errors.h"
#include "engine/aten/op_callbacks.h"
#include "engine/aten/recording_pause.h"

namespace respool {
namespace {

thread_local const std::function<void()>* before_first_op = nullptr;

std::unique_ptr<at::ObserverContext> on_handlers_op(const at::RecordFunction&) {
  if (const auto* action = std::exchange(before_first_op, nullptr)) (*action)();
  return nullptr;
}

}  // namespace

bool SignalPoll::poll() {
  constexpr double kRunTimePerPoll = 20;
  // NumPy writes without an op, so where it shares the memory the handlers wait for the end of the run.
  if (!handle_signals || backup_.has_shared_memory(frame_)) {
    next_ = std::numeric_limits<double>::infinity();
    return true;
  }
  const double start = clock_.microseconds();
  bool is_undone = false;
  const std::function<void()> undo = [&] {
    is_undone = true;
    const RecordingPause pause;
    backup_.restore(frame_);
  };
  if (backup_.is_empty() || (frame_ && frame_->is_private())) {
    handle_signals();
  } else {
    const Scoped action(before_first_op, &undo);
    const at::CallbackHandle callback =
        add_thread_callback(at::RecordFunctionCallback(on_handlers_op).scopes({at::RecordScope::FUNCTION}));
    const auto remove = c10::make_scope_exit([&] { remove_callback(callback); });
    handle_signals();
  }
  const double end = clock_.microseconds();
  next_ = end + std::max(kInterval, kRunTimePerPoll * (end - start));
  return !is_undone;
}

}  // namespace respool
