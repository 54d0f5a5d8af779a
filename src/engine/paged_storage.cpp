#include "engine/paged_storage.h"

#include <cstring>

#include "engine/compat.h"
#include "engine/profile.h"
#include "engine/tensors.h"
#include "engine/weight_watch.h"

namespace respool {

template struct compat::AccessErrorFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

namespace {

using WeightHandle = std::shared_ptr<PagedWeight>;

void delete_weight(void* handle) { delete static_cast<WeightHandle*>(handle); }

// A DataPtr cannot change its address alone, and other threads may be reading the rest. The address comes first.
void set_address(c10::StorageImpl& storage, char* address) {
  std::memcpy(static_cast<void*>(&pointer_of(storage)), &address, sizeof(address));
  TORCH_INTERNAL_ASSERT(address_of(storage) == address);
}

void seal(c10::StorageImpl& storage) {
  seal_with_error(storage,
                  "this weight is under a budget, and something reached for its memory without an operator of "
                  "torch's. Give that code a clone of it, or call respool.restore first");
}

}  // namespace

PagedWeight::PagedWeight(std::shared_ptr<Residency> residency, std::shared_ptr<stream::HostCopy> host)
    : residency_(std::move(residency)), host_(std::move(host)), id_(residency_->pager().add(host_)) {
  count_watched_weights(1);
}

PagedWeight::~PagedWeight() {
  count_watched_weights(-1);
  try {
    residency_->pager().remove(id_);
  } catch (const std::exception&) {  // the device has failed, or the process is ending
  }
}

std::shared_ptr<stream::HostCopy> PagedWeight::host_copy(bool to_edit) const {
  residency_->pager().hand_over(id_);
  if (to_edit) host_->edit();
  return host_;
}

bool is_paged(const c10::StorageImpl& storage) { return pointer_of(storage).get_deleter() == delete_weight; }

bool is_paged(const at::TensorBase& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage && is_paged(*storage.unsafeGetStorageImpl());
}

std::shared_ptr<PagedWeight> paged_weight(const c10::StorageImpl& storage) {
  return is_paged(storage) ? *static_cast<WeightHandle*>(pointer_of(storage).get_context()) : nullptr;
}

std::shared_ptr<PagedWeight> paged_weight(const Source& source) {
  const c10::intrusive_ptr<c10::StorageImpl> storage = source.state.lock();
  return storage ? paged_weight(*storage) : nullptr;
}

char* lasting_address(const c10::StorageImpl& storage) {
  return is_paged(storage) ? paged_weight(storage)->host_address() : address_of(storage);
}

char* home_of(const Source& source) {
  const WeightHandle weight = paged_weight(source);
  return weight ? weight->residency().pager().home_of(weight->id()) : nullptr;
}

void page(c10::StorageImpl& storage, std::shared_ptr<PagedWeight> weight) {
  const c10::Device device = weight->residency().device();
  storage.set_data_ptr_noswap({nullptr, new WeightHandle(std::move(weight)), delete_weight, device});
  seal(storage);
}

void unpage(c10::StorageImpl& storage, c10::DataPtr memory) {
  compat::clear_access_error(storage);
  storage.set_data_ptr_noswap(std::move(memory));
}

void seal_with_error(c10::StorageImpl& storage, const std::string& error) {
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_("respool: " + error);
  set_address(storage, nullptr);
}

Lease::Lease(std::shared_ptr<PagedWeight> weight, bool writes, double reuse)
    : weight_(std::move(weight)), queue_(weight_->residency().queue()), writes_(writes) {
  weight_->residency().budget().watch();
  const Profile::Mark mark{Profile::Mark::Wait()};
  address_ = weight_->residency().pager().acquire(weight_->id(), queue_, reuse);
}

Lease::~Lease() {
  try {
    weight_->residency().pager().release(weight_->id(), queue_, writes_);
  } catch (const std::exception&) {  // the device has failed, which the next op reports
  }
}

Exposure::Exposure(c10::Storage storage, bool writes, double reuse)
    : storage_(std::move(storage)), weight_(paged_weight(*storage_.unsafeGetStorageImpl())) {
  open(lease_.emplace(weight_, writes, reuse).address());
}

Exposure::Exposure(c10::Storage storage, InPlace)
    : storage_(std::move(storage)), weight_(paged_weight(*storage_.unsafeGetStorageImpl())) {
  open(weight_->residency().pager().lend(weight_->id(), weight_->residency().queue(), !storage_.device().is_cpu()));
}

void Exposure::open(char* address) {
  const std::lock_guard lock(weight_->mutex_);
  ++weight_->exposures_;
  set_address(*storage_.unsafeGetStorageImpl(), address);
  compat::clear_access_error(*storage_.unsafeGetStorageImpl());
}

Exposure::~Exposure() {
  const std::lock_guard lock(weight_->mutex_);
  c10::StorageImpl& storage = *storage_.unsafeGetStorageImpl();
  // An op such as resize_ may have given it memory of its own.
  if (--weight_->exposures_ > 0 || paged_weight(storage) != weight_) return;
  if (!storage.device().is_cpu() || address_of(storage) != weight_->host_address()) seal(storage);
}

}  // namespace respool
