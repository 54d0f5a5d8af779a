#include "engine/aten/op_callbacks.h"

#include <atomic>
#include <future>
#include <thread>

#include "base/forks.h"

namespace respool {

bool has_inherited_torchs_lock() {
  static std::atomic<int64_t> healthy_process = 0;
  static std::atomic<bool> is_held = false;
  if (is_held || healthy_process == fork_count()) return is_held;
  std::packaged_task<void()> first_op([] { at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION); });
  const std::future<void> done = first_op.get_future();
  std::thread(std::move(first_op)).detach();
  is_held = done.wait_for(std::chrono::seconds(5)) != std::future_status::ready;
  healthy_process = fork_count();
  return is_held;
}

at::CallbackHandle add_thread_callback(const at::RecordFunctionCallback& callback) {
  if (has_inherited_torchs_lock()) return 0;
  const ForkDelay delay;
  return at::addThreadLocalCallback(callback);
}

at::CallbackHandle add_global_callback(const at::RecordFunctionCallback& callback) {
  TORCH_CHECK(!has_inherited_torchs_lock(), kInheritedLock);
  const ForkDelay delay;
  return at::addGlobalCallback(callback);
}

void remove_callback(at::CallbackHandle handle) {
  if (has_inherited_torchs_lock()) return;
  const ForkDelay delay;
  at::removeCallback(handle);
}

}  // namespace respool
