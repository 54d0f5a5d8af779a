#include "engine/record/buffer_table.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "engine/aten/tensors.h"
#include "engine/weights/paged_storage.h"

namespace respool {

BufferTable::BufferTable(Recording& recording, std::span<const Input> inputs) : recording_(recording) {
  for (const Input& input : inputs) {
    add(input.storage, {Buffer::Kind::Input, device_of(input.storage.device()), input.bytes, input.alignment},
        input.base, {});
  }
}

bool BufferTable::knows(const at::TensorBase& tensor) const {
  return tensor.has_storage() && entries_.contains(tensor.storage().unsafeGetStorageImpl());
}

// A pin is a small allocation beside the hole that its storage left, so it should go soon. Most storages die young:
// the newest are looked at each time, and twice as many half as often.
void BufferTable::forget_freed() {
  constexpr size_t kNewest = 8;
  const size_t count = std::min(made_.size(), kNewest << std::countr_zero(recording_.tape.buffers.size() + 1));
  const auto forget = [&](const c10::StorageImpl* key) {
    return entries_.at(key).pin.expired() && entries_.erase(key) > 0;
  };
  made_.erase(std::remove_if(made_.end() - static_cast<ptrdiff_t>(count), made_.end(), forget), made_.end());
}

BufferTable::Entry& BufferTable::add(const c10::Storage& storage, Buffer buffer, int64_t base, Site site) {
  forget_freed();
  const c10::StorageImpl* key = storage.unsafeGetStorageImpl();
  if (!buffer.is_external()) made_.push_back(key);
  ExternalBuffer source;
  source.first_use = site;
  if (buffer.kind == Buffer::Kind::State) {
    source.state = storage.getWeakStorageImpl();
    source.address = lasting_address(*key);
  }
  const auto id = static_cast<BufferId>(recording_.tape.buffers.size());
  recording_.tape.buffers.push_back(buffer);
  recording_.sources.push_back(std::move(source));
  return entries_.emplace(key, Entry{storage.getWeakStorageImpl(), id, base, lasting_address(*key)}).first->second;
}

View BufferTable::view_of(const at::TensorBase& tensor, Buffer::Kind kind_if_new, Site site) {
  if (const char* kind = unsupported_kind(tensor)) throw FallbackReason{std::string("it uses ") + kind, ""};
  const c10::Storage& storage = tensor.storage();
  const char* address = lasting_address(*storage.unsafeGetStorageImpl());
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  const auto alignment = static_cast<int32_t>(std::gcd(reinterpret_cast<uintptr_t>(address), uintptr_t{16}));
  const auto found = entries_.find(storage.unsafeGetStorageImpl());
  Entry& entry = found != entries_.end()
                     ? found->second
                     : add(storage, {kind_if_new, device_of(storage.device()), bytes, alignment}, 0, site);

  Buffer& buffer = recording_.tape.buffers[entry.buffer];
  if (entry.address != address) {
    // An empty tensor that is given as `out=` gets its memory from the op.
    if (buffer.kind != Buffer::Kind::Temporary || buffer.bytes != 0) {
      throw FallbackReason{"it resizes a tensor in place", "Allocate the tensor at its final size."};
    }
    buffer.bytes = bytes;
    entry.address = address;
  }

  View view = layout_of(tensor);
  view.buffer = entry.buffer;
  if (view.numel() == 0) {
    if (buffer.kind == Buffer::Kind::Input) view.offset = 0;
    return view;
  }
  view.offset -= entry.base / view.item_size;
  if (entry.base % view.item_size != 0 || view.offset < 0 || view.end_byte() > buffer.bytes) {
    throw FallbackReason{"it reaches memory outside of the tensors that it was given", ""};
  }
  return view;
}

}  // namespace respool
