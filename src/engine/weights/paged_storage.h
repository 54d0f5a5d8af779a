#pragma once

#include "engine/aten/recording.h"
#include "engine/weights/device_budget.h"

// A storage under a budget keeps its identity, its device and its size, so ties and views stay as they are. Between ops
// it is sealed: it has no address, and whatever asks for one raises. A storage whose host copy is shared has the
// address of that copy.
namespace respool {

// What stands behind a paged storage.
class PagedWeight {
 public:
  PagedWeight(std::shared_ptr<DeviceBudget> device_budget, std::shared_ptr<stream::HostCopy> host);
  PagedWeight(const PagedWeight&) = delete;
  PagedWeight& operator=(const PagedWeight&) = delete;
  ~PagedWeight();

  DeviceBudget& device_budget() const { return *device_budget_; }
  stream::WeightId id() const { return id_; }

  // The weight's bytes as they are now, edits included. They are in memory afterwards if `to_edit`.
  std::shared_ptr<stream::HostCopy> host_copy(bool to_edit) const;
  char* host_address() const { return host_->address(); }

  // Whether others can write to its host copy unseen. Only on the CPU.
  bool is_shared() const { return host_->is_shared(); }
  void share() const { device_budget_->pager().share(id_); }

 private:
  std::shared_ptr<DeviceBudget> device_budget_;
  std::shared_ptr<stream::HostCopy> host_;
  stream::WeightId id_;
};

// Null unless the storage is under a budget.
std::shared_ptr<PagedWeight> paged_weight(const c10::StorageImpl& storage);
std::shared_ptr<PagedWeight> paged_weight(const ExternalBuffer& source);
bool is_paged(const c10::StorageImpl& storage);
bool is_paged(const at::TensorBase& tensor);

// An address that tells the storage's memory from all other, and does not change while a weight comes and goes.
char* lasting_address(const c10::StorageImpl& storage);
// The device address of a resident weight, or null for any other buffer.
char* home_of(const ExternalBuffer& source);

// These give the storage other memory. `page` returns what it had.
c10::DataPtr page(c10::StorageImpl& storage, std::shared_ptr<PagedWeight> weight);
void unpage(c10::StorageImpl& storage, c10::DataPtr memory);

// Seals the storage unless it is in use, with another message for whoever touches it next.
void seal_with_error(c10::StorageImpl& storage, const std::string& error);

// Keeps a weight on its device for the work that this thread issues meanwhile.
class Lease {
 public:
  explicit Lease(std::shared_ptr<PagedWeight> weight, bool writes = false, double reuse = 0);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  char* address() const { return address_; }

 private:
  std::shared_ptr<PagedWeight> weight_;
  stream::Stream queue_;
  bool writes_;
  char* address_;
};

// Gives a paged storage an address for as long as it lives. One that has just left its budget is left alone.
class MappedWeight {
 public:
  // Maps the weight on its device.
  MappedWeight(c10::Storage storage, bool writes, double reuse = 0);
  // For a raw pointer outside a call: where the weight is, without taking any memory of the device. On the CPU the
  // weight is shared from then on, so that the pointer stays good.
  struct InPlace {};
  MappedWeight(c10::Storage storage, InPlace);
  MappedWeight(const MappedWeight&) = delete;
  MappedWeight& operator=(const MappedWeight&) = delete;
  ~MappedWeight();

 private:
  void open(char* address, bool is_leased);

  c10::Storage storage_;
  std::shared_ptr<PagedWeight> weight_;
  std::optional<Lease> lease_;
};

}  // namespace respool
