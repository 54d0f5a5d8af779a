#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include "engine/launch/state_backup.h"

namespace respool {

// While it lives, each op that this thread dispatches first saves what it will overwrite of older storages, and how
// its generator stood.
class OpBackup {
 public:
  OpBackup(StateBackup& backup, c10::function_ref<bool(const c10::StorageImpl*)> is_older);
  OpBackup(const OpBackup&) = delete;
  OpBackup& operator=(const OpBackup&) = delete;
  ~OpBackup();

  // The recorder's fallback hands it each op. Null inside a kernel.
  static OpBackup* current();
  void run(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, const torch::jit::Stack& stack,
           c10::function_ref<void()> op);

 private:
  StateBackup& backup_;
  c10::function_ref<bool(const c10::StorageImpl*)> is_older_;
  OpBackup* outer_;
  c10::impl::IncludeDispatchKeyGuard included_;
};

}  // namespace respool
