#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <respool/weights.h>

#include <algorithm>
#include <set>
#include <thread>

#include "engine/aten/tensors.h"
#include "engine/weights/loading.h"
#include "weights/error.h"

namespace respool {
namespace {

constexpr int64_t kRingBytes = 32 << 20;

at::Tensor make_ring(bool is_for_gpu) {
  try {
    return at::empty({kRingBytes}, at::TensorOptions(at::kByte).pinned_memory(is_for_gpu));
  } catch (const c10::Error&) {  // pageable memory is only slower
    return at::empty({kRingBytes}, at::kByte);
  }
}

// Sets `is_aliased`, from the counts of references.
void find_aliases(const std::vector<at::Tensor>& tensors, std::vector<weights::Slot>& slots) {
  std::map<const void*, std::set<const c10::TensorImpl*>> known;  // by storage
  std::map<const c10::TensorImpl*, size_t> views;                 // by base
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!known[slots[i].storage].insert(tensors[i].unsafeGetTensorImpl()).second || !tensors[i].is_view()) continue;
    // A base that only these views keep alive is nobody's.
    const at::TensorBase& base = tensors[i]._base();
    if (++views[base.unsafeGetTensorImpl()] == base.use_count() && base.is_alias_of(tensors[i])) {
      known[slots[i].storage].insert(base.unsafeGetTensorImpl());
    }
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    slots[i].is_aliased = tensors[i].storage().use_count() > known[slots[i].storage].size();
  }
}

std::vector<std::string> load_from(const weights::Checkpoint& checkpoint, const NamedTensors& named,
                                   std::optional<c10::Device> device, bool strict) {
  const c10::NoGradGuard no_grad;
  TORCH_CHECK_VALUE(!device || !device->is_meta(), "respool: loading needs a device that holds values, not meta");
  std::vector<at::Tensor> tensors;
  std::vector<weights::Slot> slots;
  for (const auto& [name, tensor] : named) {
    if (!tensor.defined()) continue;  // as a Linear without a bias has one
    const char* kind = tensor.is_meta() ? nullptr : unsupported_kind(tensor);
    TORCH_CHECK_TYPE(!kind, "respool: ", checkpoint.path(), ": tensor ", name, ": it is to be loaded into ", kind);
    tensors.push_back(tensor);
    describe_tensor(tensor, slots.emplace_back(weights::Slot{.name = name, .can_untie = false}));
  }
  find_aliases(tensors, slots);
  const weights::Assignment assignment = weights::assign(slots, checkpoint, {}, strict);
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i].has_values || !slots[i].is_aliased || !assignment.sources[i].tensor) continue;
    assignment.sources[i].tensor->fail(
        "a view of it that is not among the tensors would stay on the meta device. Make that view after loading");
  }
  LoadOptions options;
  options.device = at::empty({0}, device.value_or(c10::kCPU)).device();  // which gives a bare "cuda" its index
  options.move_all = device.has_value();
  options.ring = make_ring(device ? device->is_cuda() : std::ranges::any_of(tensors, &at::Tensor::is_cuda));
  options.threads = static_cast<int>(std::clamp(std::thread::hardware_concurrency(), 2U, 16U));
  options.progress = [](uint64_t, uint64_t) {};
  const std::vector<Loaded> loaded = load_tensors(tensors, slots, assignment.sources, options);
  std::vector<std::pair<at::Tensor, at::Tensor>> writes;
  for (size_t i = 0; i < loaded.size(); ++i) {
    if (loaded[i].is_written) writes.emplace_back(tensors[i], loaded[i].contents);
  }
  write_in_place(writes);
  for (size_t i = 0; i < loaded.size(); ++i) {
    if (loaded[i].is_rebound) rebind(tensors[i], loaded[i].contents);
  }
  std::vector<std::string> unused;
  unused.reserve(assignment.unused.size());
  for (const weights::StoredTensor* tensor : assignment.unused) unused.push_back(tensor->name_in_file());
  return unused;
}

}  // namespace

std::vector<std::string> load_weights(const NamedTensors& tensors, const std::filesystem::path& path,
                                      std::optional<c10::Device> device, bool strict) {
  weights::Checkpoint checkpoint(path);
  std::vector<std::string> wanted;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.defined()) wanted.push_back(name);
  }
  const std::string prefix = weights::find_prefix(wanted, checkpoint, {});
  std::vector<std::string> outside;
  for (const weights::StoredTensor& stored : checkpoint.tensors()) {
    if (!stored.name.starts_with(prefix)) outside.push_back(stored.name);
  }
  checkpoint.descend(prefix);
  std::vector<std::string> unused = load_from(checkpoint, tensors, device, strict);
  unused.insert(unused.end(), outside.begin(), outside.end());
  return unused;
}

NamedTensors read_weights(const std::filesystem::path& path, c10::Device device) {
  const weights::Checkpoint checkpoint(path);
  NamedTensors tensors;
  for (const weights::StoredTensor& stored : checkpoint.tensors()) {
    const bool is_packed = stored.type->kind == weights::Kind::Blocks;
    tensors.emplace(stored.name, meta_like(stored, is_packed ? weights::Form::Bytes : weights::Form::Values));
  }
  load_from(checkpoint, tensors, device, true);
  return tensors;
}

}  // namespace respool
