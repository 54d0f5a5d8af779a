#include "engine/weights/offload.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <map>

#include "engine/aten/tensors.h"
#include "engine/weights/loading.h"
#include "engine/weights/paged_storage.h"

namespace respool {
namespace {

// An upload costs some microseconds whatever its size, so the smallest weights stay, up to a share of the model.
constexpr int64_t kAlwaysFixed = 512;  // bytes
constexpr int64_t kLargestFixed = 1 << 20;
constexpr int64_t kMaxFixed = 64 << 20;
constexpr int64_t kShareFixed = 100;

// The tensors on one storage.
struct Sharing {
  c10::Storage storage;
  std::vector<at::Tensor> tensors;
  bool fixed = false;

  int64_t bytes() const { return static_cast<int64_t>(storage.nbytes()); }
  int64_t footprint() const { return stream::round_up(bytes(), kAlwaysFixed); }
  c10::StorageImpl& impl() const { return *storage.unsafeGetStorageImpl(); }

  // Whether its memory came from another library or process, or has been sent to one.
  bool is_foreign() const {
    const c10::DataPtr& memory = pointer_of(impl());
    return !storage.resizable() || !storage.allocator() ||
           !(storage.allocator()->is_simple_data_ptr(memory) || c10::impl::cow::is_cow_data_ptr(memory));
  }

  void move_to(const c10::Storage& other) const {
    for (const at::Tensor& tensor : tensors) rebind(tensor, view_like(tensor, other));
  }
};

// In the model's order.
std::vector<Sharing> by_storage(const ModelTensors& model, c10::Device device) {
  std::vector<Sharing> all;
  std::map<const c10::StorageImpl*, size_t> index;
  for (const at::Tensor& tensor : model.weights) {
    const auto [entry, is_new] = index.emplace(tensor.storage().unsafeGetStorageImpl(), all.size());
    if (is_new) all.push_back({tensor.storage()});
    all[entry->second].tensors.push_back(tensor);
  }
  for (const at::Tensor& tensor : model.followers) {
    const auto found = index.find(tensor.storage().unsafeGetStorageImpl());
    if (found != index.end()) all[found->second].tensors.push_back(tensor);
  }

  std::vector<Sharing*> smallest_first;
  int64_t total = 0;
  for (Sharing& sharing : all) {
    smallest_first.push_back(&sharing);
    total += sharing.bytes();
  }
  std::stable_sort(smallest_first.begin(), smallest_first.end(),
                   [](const Sharing* a, const Sharing* b) { return a->bytes() < b->bytes(); });
  int64_t room = std::min(kMaxFixed, total / kShareFixed);
  for (Sharing* sharing : smallest_first) {
    room -= sharing->footprint();
    const bool is_small = sharing->bytes() <= kAlwaysFixed || (sharing->bytes() < kLargestFixed && room >= 0);
    const bool stays_on_gpu = !device.is_cpu() && sharing->storage.device() == device;
    sharing->fixed = !is_paged(sharing->impl()) && (is_small || (stays_on_gpu && sharing->is_foreign()));
  }
  return all;
}

// Hides the ops that move a weight from dispatch modes and transforms, which might not run them.
c10::impl::ExcludeDispatchKeyGuard plain_ops() {
  using c10::DispatchKey;
  return c10::impl::ExcludeDispatchKeyGuard(
      c10::DispatchKeySet({DispatchKey::Python, DispatchKey::PythonTLSSnapshot, DispatchKey::Functionalize,
                           DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode}));
}

void copy_bytes(const c10::Storage& to, const c10::Storage& from) {
  const auto bytes = static_cast<int64_t>(from.nbytes());
  const c10::InferenceMode mode;
  if (bytes > 0) bytes_of(to, 0, bytes).view(at::kByte).copy_(bytes_of(from, 0, bytes).view(at::kByte));
}

c10::Storage storage_over(const stream::HostCopy& host) { return borrow({}, host.address(), host.bytes()); }

c10::Storage empty_storage(int64_t bytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), c10::DataPtr(nullptr, device),
          c10::GetAllocator(device.type()), /*resizable=*/true};
}

c10::DataPtr owning_pointer(const std::shared_ptr<stream::HostCopy>& host) {
  return pointer_owned_by(host, host->address());
}

// Memory on the weight's device, with the bytes of its host copy.
c10::DataPtr memory_with(const std::shared_ptr<stream::HostCopy>& host, c10::Device device) {
  if (device.is_cpu()) return owning_pointer(host);
  const c10::Storage uploaded = allocate(device_of(device), host->bytes());
  copy_bytes(uploaded, storage_over(*host));
  return uploaded.set_data_ptr({});
}

// `old_memory` is where the storage's own memory will be kept.
std::shared_ptr<stream::HostCopy> host_copy_of(const Sharing& sharing, const ModelTensors& model,
                                               const DeviceBudget& device_budget,
                                               const std::shared_ptr<c10::DataPtr>& old_memory) {
  const c10::Device device = device_budget.device();
  const bool stays = sharing.storage.device() == device;
  if (const auto weight = paged_weight(sharing.impl())) {
    return stays ? weight->host_copy(false) : weight->host_copy(false)->clone();
  }
  if (const auto stored = model.stored.find(&sharing.impl()); stored != model.stored.end()) {
    return std::make_shared<stream::HostCopy>(sharing.bytes(), 0, stored->second);
  }
  // The memory of a lazy clone becomes its own first.
  if (stays && c10::impl::cow::is_cow_data_ptr(pointer_of(sharing.impl()))) sharing.storage.mutable_data();
  char* address = address_of(sharing.impl());
  const auto skew =
      static_cast<int64_t>(stays ? reinterpret_cast<uintptr_t>(address) % (device.is_cpu() ? 64 : 256) : 0);
  if (stays && device.is_cpu()) {  // anything may have its address
    return std::make_shared<stream::HostCopy>(sharing.bytes(), skew, std::shared_ptr<char>(old_memory, address),
                                              !device_budget.seals_cpu());
  }
  auto host = std::make_shared<stream::HostCopy>(sharing.bytes(), skew);
  copy_bytes(storage_over(*host), sharing.storage);
  return host;
}

void move_plain(const Sharing& sharing, c10::Device device) {
  if (sharing.storage.device() == device) return;
  const c10::Storage moved = allocate(device_of(device), sharing.bytes());
  copy_bytes(moved, sharing.storage);
  sharing.move_to(moved);
}

}  // namespace

stream::Minimum minimum_for(const ModelTensors& tensors, DeviceBudget& device_budget) {
  std::vector<stream::Candidate> paged;
  int64_t fixed = 0;
  for (const Sharing& sharing : by_storage(tensors, device_budget.device())) {
    if (sharing.fixed) fixed += sharing.footprint();
    if (!sharing.fixed) paged.push_back({sharing.footprint()});
  }
  return device_budget.budget().minimum_for(paged, fixed);
}

void put_under_budget(const ModelTensors& tensors, const std::shared_ptr<DeviceBudget>& device_budget) {
  const c10::Device device = device_budget->device();
  const auto unseen = plain_ops();
  std::vector<Sharing> all = by_storage(tensors, device);
  for (Sharing& sharing : all) {
    const std::shared_ptr<PagedWeight> old = paged_weight(sharing.impl());
    if (sharing.fixed || (old && &old->device_budget() == device_budget.get())) continue;
    const auto old_memory = std::make_shared<c10::DataPtr>();
    std::shared_ptr<stream::HostCopy> host = host_copy_of(sharing, tensors, *device_budget, old_memory);
    if (is_half(dtype_of(sharing.tensors[0].scalar_type()))) host->mark_halves();
    auto weight = std::make_shared<PagedWeight>(device_budget, std::move(host));
    if (sharing.storage.device() == device) {
      *old_memory = page(sharing.impl(), std::move(weight));
    } else {
      const c10::Storage paged = empty_storage(sharing.bytes(), device);
      page(*paged.unsafeGetStorageImpl(), std::move(weight));
      sharing.move_to(paged);
    }
    sharing = {};  // so that the host never holds two copies of the model
  }
  int64_t fixed = 0;
  for (const Sharing& sharing : all) {
    if (!sharing.fixed) continue;
    if (const auto stored = tensors.stored.find(&sharing.impl()); stored != tensors.stored.end()) {
      stored->second->read(0, sharing.bytes(), address_of(sharing.impl()));
    }
    move_plain(sharing, device);
    fixed += sharing.footprint();
  }
  all.clear();
  device_budget->budget().set_fixed(fixed);
}

void take_out_of_budget(c10::StorageImpl& storage) {
  const std::shared_ptr<PagedWeight> weight = paged_weight(storage);
  if (!weight) return;
  const auto unseen = plain_ops();
  if (storage.device().is_cpu()) weight->share();  // an op may be using it
  unpage(storage, memory_with(weight->host_copy(true), storage.device()));
}

void take_out_for_good(c10::StorageImpl& storage) {
  take_out_of_budget(storage);
  storage.set_resizable(false);
}

void take_out_of_budget(const ModelTensors& tensors, c10::Device device) {
  const auto unseen = plain_ops();
  for (Sharing& sharing : by_storage(tensors, device)) {
    const std::shared_ptr<PagedWeight> weight = paged_weight(sharing.impl());
    if (!weight) {
      move_plain(sharing, device);
      continue;
    }
    if (sharing.storage.device() == device) {
      take_out_of_budget(sharing.impl());
    } else {
      const c10::Storage plain = empty_storage(sharing.bytes(), device);
      plain.set_data_ptr_noswap(memory_with(weight->host_copy(true), device));
      sharing.move_to(plain);
    }
    sharing = {};
  }
}

}  // namespace respool
