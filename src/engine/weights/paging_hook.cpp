#include "engine/weights/paging_hook.h"

#include <ATen/record_function.h>

#include <list>

#include "base/names.h"
#include "engine/aten/errors.h"
#include "engine/aten/observed_op.h"
#include "engine/aten/op_callbacks.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/tensor_arguments.h"
#include "engine/weights/offload.h"
#include "engine/weights/paged_storage.h"

namespace respool {
namespace {

struct OpWeights final : at::ObserverContext {
  std::list<MappedWeight> mapped_weights;
};

// Whether the operator is neither torch's nor respool's, whose schemas are known to be right.
bool is_extension(const c10::OperatorHandle& handle) {
  return !starts_with_one_of(handle.operator_name().name,
                             {"aten::", "respool::", "prims::", "quantized::", "mkl::", "mkldnn::", "onednn::"});
}

// False where an op of ATen's only looks at the argument's shape, or views it. One that may have to copy, as `to`
// does, calls another op for that.
bool touches_values(const c10::OperatorHandle& handle, size_t position) {
  if (!handle.operator_name().name.starts_with("aten::")) return true;
  const std::string_view name = base_name(handle);
  if (name == "set_") return true;  // which asks for the addresses of both storages
  if (name.ends_with("_like") || name.starts_with("new_") || name.starts_with("sym_") ||
      is_one_of(name, {"_has_compatible_shallow_copy_type", "result_type", "is_same_size", "is_set_to", "set_data",
                       "requires_grad_", "record_stream", "_unsafe_view", "_lazy_clone"})) {
    return false;
  }
  const c10::AliasInfo* alias = handle.schema().arguments()[position].alias_info();
  return !alias || (alias->isWrite() && (!handle.hasTag(at::Tag::inplace_view) || name.starts_with("resize")));
}

// On the CPU an RNN calls ops for each layer, and each of those brings its own weights. cuDNN has all in one block.
bool leaves_layers_to_other_ops(const c10::OperatorHandle& handle, const at::Tensor& weight) {
  return weight.is_cpu() &&
         is_one_of(handle.operator_name().name, {"aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"});
}

// An extension's schema is often inferred or incomplete, and nothing checks it.
bool may_write(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments, size_t position) {
  return is_extension(handle) || writes_argument(handle, arguments, position);
}

// The rows of a matmul, or the pixels of a convolution.
double reuse_of(const at::Tensor& weight, int64_t largest_activation) {
  return weight.dim() < 2
             ? 1
             : std::max(1.0, static_cast<double>(largest_activation) / static_cast<double>(weight.size(1)));
}

// As `set_` takes one, with which torch indexes a storage.
bool is_paged_storage(const c10::IValue& value) {
  return value.isStorage() && is_paged(*value.toStorage().unsafeGetStorageImpl());
}

// Torch swallows what an observer throws. A weight that cannot be had stays sealed, and the op raises the cause.
void expose(OpWeights& weights, const c10::OperatorHandle& handle, const c10::Storage& storage, bool writes,
            double reuse) {
  try {
    // A collective runs on after the op has returned, and does not declare what it writes.
    if (handle.operator_name().name.find("c10d") != std::string::npos) {
      if (storage.device().is_cpu()) return take_out_for_good(*storage.unsafeGetStorageImpl());
      throw std::runtime_error("a collective cannot take a weight that is under a budget. Give it a clone");
    }
    weights.mapped_weights.emplace_back(storage, writes, reuse);
  } catch (const std::exception& error) {
    seal_with_error(*storage.unsafeGetStorageImpl(), summary_of(error));
  }
}

std::unique_ptr<at::ObserverContext> bring_weights(const at::RecordFunction& function) {
  bool has_weights = false;
  int64_t largest_activation = 0;
  for (const c10::IValue& value : function.inputs()) {
    has_weights |= is_paged_storage(value);
    for_each_dense_tensor(value, [&](const at::Tensor& tensor) {
      has_weights |= is_paged(tensor);
      if (is_paged(tensor) || tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return;
      largest_activation = std::max(largest_activation, tensor.numel());
    });
  }
  const std::optional<c10::OperatorHandle> handle = has_weights ? operator_observed(function) : std::nullopt;
  if (!handle || function.inputs().size() < handle->schema().arguments().size()) return nullptr;

  const auto arguments = top_of(function.inputs(), handle->schema().arguments().size());
  auto weights = std::make_unique<OpWeights>();
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (is_paged_storage(arguments[position])) {
      expose(*weights, *handle, arguments[position].toStorage(), may_write(*handle, arguments, position), 1);
    }
    for_each_dense_tensor(arguments[position], [&](const at::Tensor& tensor) {
      if (!is_paged(tensor) || !touches_values(*handle, position) || leaves_layers_to_other_ops(*handle, tensor))
        return;
      expose(*weights, *handle, tensor.storage(), may_write(*handle, arguments, position),
             reuse_of(tensor, largest_activation));
    });
  }
  return weights;
}

void release_weights(const at::RecordFunction&, at::ObserverContext* weights) {
  if (weights) static_cast<OpWeights*>(weights)->mapped_weights.clear();
}

}  // namespace

void count_watched_weights(int change) {
  static ForkSafeMutex mutex;
  static int64_t count = 0;
  static at::CallbackHandle callback = 0;
  const std::lock_guard lock(mutex);
  if (count == 0) {
    callback = add_global_callback(at::RecordFunctionCallback(bring_weights, release_weights)
                                       .needsInputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
  }
  count += change;
  if (count == 0) remove_callback(callback);
}

}  // namespace respool
