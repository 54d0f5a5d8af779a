#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "engine/recording.h"

namespace respool {

// The memory of one run of a tape. A buffer is bound, or allocated, when it is first asked for.
class Frame {
 public:
  Frame(const Tape& tape, std::span<const Source> sources, std::span<const Input> inputs)
      : tape_(&tape), sources_(sources), inputs_(inputs), bound_(tape.buffers.size()) {}

  // From now on new memory is filled with NaNs, so that a read of what nothing wrote shows.
  void poison() { poison_ = true; }

  // From now on a buffer that has an address here lives there. An empty span ends that.
  void place(std::span<char* const> addresses);

  void bind(BufferId buffer, c10::Storage storage, int64_t base = 0) { bound_[buffer] = {std::move(storage), base}; }
  // Takes over the memory of an op's result, or copies it if the buffer is placed.
  void adopt(BufferId buffer, const c10::Storage& storage);
  void release(BufferId buffer) { bound_[buffer] = {}; }
  bool is_bound(BufferId buffer) const { return static_cast<bool>(bound_[buffer].storage); }

  const c10::Storage& storage(BufferId buffer) { return binding(buffer).storage; }
  char* address(BufferId buffer);
  // Gives a copy-on-write storage memory of its own, as ATen does before it writes.
  void prepare_write(BufferId buffer) { storage(buffer).mutable_data(); }
  at::Tensor tensor(const View& view);
  at::Tensor bytes(BufferId buffer);

  const Tape& tape() const { return *tape_; }
  std::span<const Input> inputs() const { return inputs_; }

 private:
  struct Binding {
    c10::Storage storage;
    int64_t base = 0;
  };

  const Binding& binding(BufferId buffer);
  char* placed(BufferId buffer) const { return addresses_.empty() ? nullptr : addresses_[buffer]; }

  const Tape* tape_;
  std::span<const Source> sources_;
  std::span<const Input> inputs_;
  std::span<char* const> addresses_;
  std::vector<Binding> bound_;
  bool poison_ = false;
};

}  // namespace respool
