#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_map>
#include <unordered_set>

namespace respool {

// Notes which storages the ops of a call write, of those that existed before it, and what they held.
class UndoLog {
 public:
  struct Written {
    at::Tensor bytes;   // of the whole storage
    at::Tensor before;  // on the host; undefined if an earlier `take` has given it
    int64_t writes = 0;
  };

  // Call it before the write.
  void note_write(const at::Tensor& tensor);
  void before_op(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments);
  void note_new(const at::Tensor& tensor) { new_.insert(tensor.storage().unsafeGetStorageImpl()); }

  // Ends a call, and returns what it wrote.
  std::vector<Written> take();

 private:
  std::unordered_map<const c10::StorageImpl*, Written> written_;
  std::unordered_set<const c10::StorageImpl*> new_;
};

}  // namespace respool
