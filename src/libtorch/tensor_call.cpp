#include "libtorch/tensor_call.h"

#include <algorithm>

#include "engine/aten/input_grouper.h"
#include "engine/aten/modes.h"
#include "engine/aten/tensors.h"
#include "engine/replay/replayer.h"

namespace respool {

TensorCall::TensorCall(std::span<const at::Tensor> arguments, std::span<const at::Tensor> state,
                       std::vector<int64_t> numbers)
    : key(std::move(numbers)) {
  key.insert(key.begin(), {std::ssize(key), std::ssize(arguments), std::ssize(state)});
  if (const char* mode = blocking_mode()) fallback_reason = mode;
  append_modes(key);
  c10::Device accelerator = c10::kCPU;
  const auto describe = [&](const at::Tensor& tensor) {
    key.push_back(tensor.defined());
    if (!tensor.defined() || fallback_reason) return false;
    if (const char* kind = unsupported_kind(tensor)) {
      fallback_reason = std::string("it is given ") + kind;
      return false;
    }
    append_layout(*tensor.unsafeGetTensorImpl(), key);
    if (!tensor.is_cpu()) accelerator = tensor.device();
    return true;
  };

  InputGrouper grouper;
  for (const at::Tensor& tensor : arguments) {
    if (!describe(tensor)) continue;
    // Kernels take other paths if two arguments are the same tensor.
    key.push_back(std::ranges::find_if(arguments, [&](const at::Tensor& t) { return t.is_same(tensor); }) -
                  arguments.begin());
    grouper.add(tensor, false);
  }
  inputs = grouper.finish(key);
  for (const at::Tensor& tensor : state) {
    if (!describe(tensor)) continue;
    const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    key.insert(key.end(), {reinterpret_cast<int64_t>(storage), reinterpret_cast<int64_t>(address_of(*storage)),
                           tensor.storage_offset()});
    // A recording could not tell by which way the function reached it.
    if (std::ranges::any_of(inputs, [&](const Input& in) { return in.storage.unsafeGetStorageImpl() == storage; })) {
      fallback_reason = "an argument shares its memory with its state";
    }
  }
  if (accelerator.is_cpu()) return;
  const Device device = device_of(accelerator);
  append_device_settings(device, key);
  if (Replayer::caller_is_capturing(device)) fallback_reason = "the caller is capturing a CUDA graph";
}

}  // namespace respool
