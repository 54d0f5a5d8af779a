#include "engine/adoption.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "engine/loading.h"
#include "engine/paged_storage.h"
#include "engine/tensors.h"

namespace respool {
namespace {

// An upload costs some microseconds whatever its size, so the smallest weights stay, up to a share of the model.
constexpr int64_t kAlwaysFixed = 512;  // bytes
constexpr int64_t kLargestFixed = 1 << 20;
constexpr int64_t kMostFixed = 64 << 20;
constexpr int64_t kShareFixed = 100;

// The tensors on one storage.
struct Sharing {
  c10::Storage storage;
  std::vector<at::Tensor> tensors;
  bool fixed = false;

  int64_t bytes() const { return static_cast<int64_t>(storage.nbytes()); }
  int64_t footprint() const { return stream::round_up(bytes(), kAlwaysFixed); }
  c10::StorageImpl& impl() const { return *storage.unsafeGetStorageImpl(); }

  void move_to(const c10::Storage& other) const {
    for (const at::Tensor& tensor : tensors) rebind(tensor, view_like(tensor, other));
  }
};

// In the model's order.
std::vector<Sharing> by_storage(const ModelTensors& model) {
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
  int64_t room = std::min(kMostFixed, total / kShareFixed);
  for (Sharing* sharing : smallest_first) {
    room -= sharing->footprint();
    sharing->fixed = !is_paged(sharing->impl()) &&
                     (sharing->bytes() <= kAlwaysFixed || (sharing->bytes() < kLargestFixed && room >= 0));
  }
  return all;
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

std::shared_ptr<stream::HostCopy> host_copy_of(const Sharing& sharing, const ModelTensors& model, c10::Device device) {
  if (const auto weight = paged_weight(sharing.impl())) return weight->host_copy(false);
  if (const auto stored = model.stored.find(&sharing.impl()); stored != model.stored.end()) {
    return std::make_shared<stream::HostCopy>(sharing.bytes(), 0, stored->second);
  }
  const auto address = reinterpret_cast<uintptr_t>(address_of(sharing.impl()));
  const int64_t skew =
      sharing.storage.device() != device ? 0 : static_cast<int64_t>(address % (device.is_cpu() ? 64 : 256));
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

stream::Minimum minimum_for(const ModelTensors& tensors, Residency& residency) {
  std::vector<stream::Candidate> paged;
  int64_t fixed = 0;
  for (const Sharing& sharing : by_storage(tensors)) {
    if (sharing.fixed) fixed += sharing.footprint();
    if (!sharing.fixed) paged.push_back({sharing.footprint()});
  }
  return residency.budget().minimum_for(paged, fixed);
}

void put_under_budget(const ModelTensors& tensors, const std::shared_ptr<Residency>& residency) {
  const c10::Device device = residency->device();
  std::vector<Sharing> all = by_storage(tensors);
  for (Sharing& sharing : all) {
    const std::shared_ptr<PagedWeight> old = paged_weight(sharing.impl());
    if (sharing.fixed || (old && &old->residency() == residency.get())) continue;
    auto weight = std::make_shared<PagedWeight>(residency, host_copy_of(sharing, tensors, device));
    // Memory that is not the storage's to resize may be NumPy's too.
    if (sharing.storage.device() == device && sharing.storage.resizable()) {
      page(sharing.impl(), std::move(weight));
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
  residency->budget().set_fixed(fixed);
}

void take_out_of_budget(c10::StorageImpl& storage) {
  unpage(storage, owning_pointer(paged_weight(storage)->host_copy(true)));
}

void take_out_of_budget(const ModelTensors& tensors, c10::Device device) {
  for (Sharing& sharing : by_storage(tensors)) {
    const std::shared_ptr<PagedWeight> weight = paged_weight(sharing.impl());
    if (!weight) {
      move_plain(sharing, device);
      continue;
    }
    const std::shared_ptr<stream::HostCopy> host = weight->host_copy(true);
    c10::DataPtr memory = owning_pointer(host);
    if (!device.is_cpu()) {
      const c10::Storage uploaded = allocate(device_of(device), sharing.bytes());
      copy_bytes(uploaded, storage_over(*host));
      memory = uploaded.set_data_ptr({});
    }
    if (sharing.storage.device() == device) {
      unpage(sharing.impl(), std::move(memory));
    } else {
      const c10::Storage plain = empty_storage(sharing.bytes(), device);
      plain.set_data_ptr_noswap(std::move(memory));
      sharing.move_to(plain);
    }
    sharing = {};
  }
}

}  // namespace respool
