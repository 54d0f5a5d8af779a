#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <unordered_set>

namespace respool {

// Keeps what the ops of a call overwrite in tensors that existed before it, so that the call can be undone.
class Journal {
 public:
  // Keeps the tensor's sizes, strides and storage.
  void keep_layout(const at::Tensor& tensor);
  // Keeps its values, unless an op made it since the last `undo`.
  void keep_values(const at::Tensor& tensor);

  void before_op(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments);
  void note_new(const at::Tensor& tensor) { new_.insert(tensor.storage().unsafeGetStorageImpl()); }

  // Puts back all that was ever kept. It can be called after each of several calls.
  void undo();

 private:
  using Pairs = std::vector<std::pair<at::Tensor, at::Tensor>>;  // a tensor, and what it was

  Pairs layouts_;
  Pairs values_;
  std::set<std::vector<int64_t>> kept_;  // the views in `values_`
  std::unordered_set<const c10::StorageImpl*> new_;
};

}  // namespace respool
