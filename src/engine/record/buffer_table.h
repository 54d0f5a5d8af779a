#pragma once

#include <ATen/core/TensorBase.h>

#include <memory_resource>
#include <span>
#include <unordered_map>

#include "engine/aten/fallback_reason.h"
#include "engine/aten/recording.h"

namespace respool {

// Gives each storage that a call touches a buffer of its recording. It keeps no storage's memory alive.
class BufferTable {
 public:
  BufferTable(Recording& recording, std::span<const Input> inputs);

  bool knows(const at::TensorBase& tensor) const;

  // A storage that is seen here for the first time becomes a buffer of the given kind.
  View view_of(const at::TensorBase& tensor, Buffer::Kind kind_if_new, Site site);

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> pin;  // keeps the key from being used for another storage
    BufferId buffer;
    int64_t base;
    const char* address;
  };

  Entry& add(const c10::Storage& storage, Buffer buffer, int64_t base, Site site);
  void forget_freed();

  Recording& recording_;
  std::pmr::unsynchronized_pool_resource pool_;  // packed_tape.h says why
  std::pmr::unordered_map<const c10::StorageImpl*, Entry> entries_{&pool_};
  std::vector<const c10::StorageImpl*> made_;  // the keys that the call itself made, oldest first
};

}  // namespace respool
