#include "engine/weights/paged_storage.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>

#include "engine/aten/compat.h"
#include "engine/aten/tensors.h"
#include "engine/profile/profile.h"
#include "engine/weights/paging_hook.h"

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

const WeightHandle& handle_of(const c10::StorageImpl& storage) {
  static const WeightHandle& none = *new WeightHandle;
  return is_paged(storage) ? *static_cast<WeightHandle*>(pointer_of(storage).get_context()) : none;
}

void seal(c10::StorageImpl& storage, const std::string& error) {
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_("respool: " + error);
  set_address(storage, nullptr);
}

void unseal(c10::StorageImpl& storage, char* address) {
  set_address(storage, address);
  compat::clear_access_error(storage);
}

// The storages that have a MappedWeight. The lock also covers what stands behind each paged storage.
struct Exposed {
  struct Entry {
    c10::StorageImpl* storage;
    ThreadId thread;
  };

  ForkSafeMutex mutex;
  std::vector<Entry> entries;

  bool has(const c10::StorageImpl& storage) const {
    return std::ranges::find(entries, &storage, &Entry::storage) != entries.end();
  }

  // An op such as resize_ may have given the storage memory of its own.
  void close_if_unused(c10::StorageImpl& storage) const {
    const WeightHandle& weight = handle_of(storage);
    if (!weight || has(storage)) return;
    if (weight->is_shared()) return unseal(storage, weight->host_address());
    seal(storage,
         "this weight is under a budget, and something reached for its memory without an operator of "
         "torch's. Give that code a clone of it, or call respool.restore first");
  }
};

Exposed& exposed();

void close_lost_exposures() {
  std::vector<Exposed::Entry>& entries = exposed().entries;
  const std::vector<Exposed::Entry> before = entries;
  std::erase_if(entries, [](const Exposed::Entry& entry) { return is_left_behind(entry.thread); });
  for (const Exposed::Entry& entry : before) exposed().close_if_unused(*entry.storage);
}

Exposed& exposed() {
  static Exposed* const all = new Exposed;
  return *all;
}

}  // namespace

PagedWeight::PagedWeight(std::shared_ptr<DeviceBudget> device_budget, std::shared_ptr<stream::HostCopy> host)
    : device_budget_(std::move(device_budget)), host_(std::move(host)), id_(device_budget_->pager().add(host_)) {
  [[maybe_unused]] static const int fork_handler = (exposed(), pthread_atfork(nullptr, nullptr, close_lost_exposures));
  count_watched_weights(1);
}

PagedWeight::~PagedWeight() {
  count_watched_weights(-1);
  try {
    device_budget_->pager().remove(id_);
  } catch (const std::exception&) {  // the device has failed, or the process is ending
  }
}

std::shared_ptr<stream::HostCopy> PagedWeight::host_copy(bool to_edit) const {
  device_budget_->pager().hand_over(id_);
  if (to_edit) host_->edit();
  return host_;
}

bool is_paged(const c10::StorageImpl& storage) { return pointer_of(storage).get_deleter() == delete_weight; }

bool is_paged(const at::TensorBase& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage && is_paged(*storage.unsafeGetStorageImpl());
}

std::shared_ptr<PagedWeight> paged_weight(const c10::StorageImpl& storage) {
  if (!is_paged(storage)) return nullptr;
  const std::lock_guard lock(exposed().mutex);
  return handle_of(storage);
}

std::shared_ptr<PagedWeight> paged_weight(const ExternalBuffer& source) {
  const c10::intrusive_ptr<c10::StorageImpl> storage = source.state.lock();
  return storage ? paged_weight(*storage) : nullptr;
}

char* lasting_address(const c10::StorageImpl& storage) {
  const WeightHandle weight = paged_weight(storage);
  return weight ? weight->host_address() : address_of(storage);
}

char* home_of(const ExternalBuffer& source) {
  const WeightHandle weight = paged_weight(source);
  return weight ? weight->device_budget().pager().home_of(weight->id()) : nullptr;
}

c10::DataPtr page(c10::StorageImpl& storage, std::shared_ptr<PagedWeight> weight) {
  const c10::Device device = weight->device_budget().device();
  // An op in another thread goes on with the address that it has.
  c10::DataPtr paged(address_of(storage), new WeightHandle(std::move(weight)), delete_weight, device);
  const std::lock_guard lock(exposed().mutex);
  c10::DataPtr old = storage.set_data_ptr(std::move(paged));
  exposed().close_if_unused(storage);
  return old;
}

void unpage(c10::StorageImpl& storage, c10::DataPtr memory) {
  const std::lock_guard lock(exposed().mutex);
  memory = storage.set_data_ptr(std::move(memory));  // the weight ends after the lock is released
  compat::clear_access_error(storage);
}

void seal_with_error(c10::StorageImpl& storage, const std::string& error) {
  const std::lock_guard lock(exposed().mutex);
  if (is_paged(storage) && !exposed().has(storage)) seal(storage, error);
}

Lease::Lease(std::shared_ptr<PagedWeight> weight, bool writes, double reuse)
    : weight_(std::move(weight)), queue_(weight_->device_budget().queue()), writes_(writes) {
  weight_->device_budget().budget().watch();
  const Profile::Mark mark{Profile::Mark::Wait()};
  address_ = weight_->device_budget().pager().acquire(weight_->id(), queue_, reuse);
}

Lease::~Lease() {
  try {
    weight_->device_budget().pager().release(weight_->id(), queue_, writes_);
  } catch (const std::exception&) {  // the device has failed, which the next op reports
  }
}

MappedWeight::MappedWeight(c10::Storage storage, bool writes, double reuse)
    : storage_(std::move(storage)), weight_(paged_weight(*storage_.unsafeGetStorageImpl())) {
  if (weight_) open(lease_.emplace(weight_, writes, reuse).address(), true);
}

MappedWeight::MappedWeight(c10::Storage storage, InPlace)
    : storage_(std::move(storage)), weight_(paged_weight(*storage_.unsafeGetStorageImpl())) {
  if (!weight_) return;
  if (storage_.device().is_cpu()) weight_->share();
  DeviceBudget& device_budget = weight_->device_budget();
  open(weight_->is_shared() ? nullptr : device_budget.pager().lend(weight_->id(), device_budget.queue()), false);
}

// A storage has one address for all its mappings. A shared one has its host copy's, which anything may take and keep.
void MappedWeight::open(char* address, bool is_leased) {
  c10::StorageImpl& storage = *storage_.unsafeGetStorageImpl();
  const std::lock_guard lock(exposed().mutex);
  const bool is_shared = weight_->is_shared();
  if (handle_of(storage) == weight_ && (is_shared || is_leased || !exposed().has(storage))) {
    unseal(storage, is_shared ? weight_->host_address() : address);
  }
  exposed().entries.push_back({&storage, current_thread()});
}

MappedWeight::~MappedWeight() {
  if (!weight_) return;
  c10::StorageImpl& storage = *storage_.unsafeGetStorageImpl();
  const std::lock_guard lock(exposed().mutex);
  std::vector<Exposed::Entry>& entries = exposed().entries;
  entries.erase(std::find_if(entries.begin(), entries.end() - 1, [&](const Exposed::Entry& entry) {
    return entry.storage == &storage && entry.thread == current_thread();
  }));
  exposed().close_if_unused(storage);
}

}  // namespace respool
