#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace respool {

// Visits the value if it is a tensor with a storage that its own ops use, or such tensors in it if it is a list.
template <typename Visitor>
void for_each_dense_tensor(const c10::IValue& value, Visitor&& visit) {
  const auto visit_one = [&](const c10::IValue& item) {
    if (!item.isTensor()) return;
    const c10::TensorImpl& impl = *item.unsafeToTensorImpl();
    if (impl.key_set().has(c10::DispatchKey::Dense) && impl.unsafe_storage() && !impl.is_python_dispatch()) {
      visit(item.toTensor());
    }
  };
  if (!value.isList()) return visit_one(value);
  for (const c10::IValue& item : value.toListRef()) visit_one(item);
}

}  // namespace respool
