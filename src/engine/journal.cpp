#include "engine/journal.h"

#include <c10/core/InferenceMode.h>

#include "engine/op_rules.h"
#include "engine/recorder.h"
#include "engine/tensor_arguments.h"
#include "engine/tensors.h"

namespace respool {
namespace {

std::vector<int64_t> view_key(const at::Tensor& tensor) {
  std::vector<int64_t> key = {reinterpret_cast<int64_t>(tensor.storage().unsafeGetStorageImpl()),
                              tensor.storage_offset(), static_cast<int64_t>(tensor.scalar_type())};
  key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
  key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  return key;
}

}  // namespace

void Journal::keep_layout(const at::Tensor& tensor) {
  if (!unsupported_kind(tensor)) layouts_.emplace_back(tensor, tensor.variable_data());
}

void Journal::keep_values(const at::Tensor& tensor) {
  if (unsupported_kind(tensor) || new_.contains(tensor.storage().unsafeGetStorageImpl())) return;
  if (!kept_.insert(view_key(tensor)).second) return;
  Recorder::unseen([&] {
    const c10::InferenceMode mode;
    at::Tensor alias = tensor.variable_data();
    for (int64_t dim = 0; dim < alias.dim(); ++dim) {
      if (alias.stride(dim) == 0 && alias.size(dim) > 1) alias = alias.narrow(dim, 0, 1);
    }
    values_.emplace_back(alias, alias.clone());
  });
}

void Journal::before_op(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments) {
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (!writes_argument(handle, arguments, position)) continue;
    for_each_dense_tensor(arguments[position], [&](const at::Tensor& tensor) { keep_values(tensor); });
  }
}

void Journal::undo() {
  new_.clear();
  for (const auto& [tensor, before] : layouts_) {
    if (view_key(tensor) != view_key(before)) tensor.set_data(before);
  }
  const c10::InferenceMode mode;
  // Where views overlap, the first that was kept has the oldest values.
  for (auto entry = values_.rbegin(); entry != values_.rend(); ++entry) entry->first.copy_(entry->second);
}

}  // namespace respool
