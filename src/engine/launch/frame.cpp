#include "engine/launch/frame.h"

#include "engine/aten/tensors.h"

namespace respool {

void Frame::place(std::span<char* const> addresses) {
  for (BufferId b = 0; b < std::ssize(bound_); ++b) {
    if (bound_[b].storage && (placed(b) || (!addresses.empty() && addresses[b]))) release(b);
  }
  addresses_ = addresses;
}

const Frame::Binding& Frame::binding(BufferId id) {
  Binding& slot = bound_[id];
  if (slot.storage) return slot;
  const Buffer& buffer = tape_->buffers[id];
  if (char* address = placed(id)) {
    slot.storage = borrow(buffer.device, address, buffer.bytes);
  } else if (buffer.kind == Buffer::Kind::Input) {
    slot = {inputs_[id].storage, inputs_[id].base};
  } else if (buffer.kind == Buffer::Kind::Constant) {
    slot.storage = sources_[id].constant;
  } else if (buffer.kind == Buffer::Kind::State) {
    slot.storage = sources_[id].state.lock();
    TORCH_CHECK(slot.storage, "a weight was freed while its model was running");
  } else {
    slot.storage = allocate(buffer.device, buffer.bytes);
    if (poison_) bytes_of(slot.storage, 0, buffer.bytes).view(at::kByte).fill_(0xff);
  }
  return slot;
}

void Frame::take_result(BufferId id, const c10::Storage& storage) {
  char* address = placed(id);
  if (!address) return bind(id, storage);
  const Buffer& buffer = tape_->buffers[id];
  cuda::copy(address, storage.data(), buffer.bytes, current_stream(buffer.device));
}

char* Frame::address(BufferId buffer) {
  const Binding& slot = binding(buffer);
  return static_cast<char*>(slot.storage.data_ptr().get()) + slot.base;  // which throws for a weight that is away
}

at::Tensor Frame::tensor(const View& view) {
  const Binding& slot = binding(view.buffer);
  return make_tensor(slot.storage, slot.base, view);
}

at::Tensor Frame::bytes(BufferId buffer) {
  const Binding& slot = binding(buffer);
  return bytes_of(slot.storage, slot.base, tape_->buffers[buffer].bytes);
}

}  // namespace respool
