#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "engine/aten/recording.h"

namespace respool {

class CollectiveLog;
class PrivateGenerators;

// The memory of one run of a tape. A buffer is bound, or allocated, when it is first asked for.
class Frame {
 public:
  // With `generators` the frame is private: the buffers that its run writes are copies too.
  Frame(const Tape& tape, std::span<const ExternalBuffer> sources, std::span<const Input> inputs,
        PrivateGenerators* generators = nullptr)
      : tape_(&tape), sources_(sources), inputs_(inputs), generators_(generators), bound_(tape.buffers.size()) {}

  bool is_private() const { return generators_ != nullptr; }
  PrivateGenerators* generators() const { return generators_; }

  // A frame on the same inputs and state, with nothing bound. This one must outlive it.
  Frame blank() const { return {*tape_, sources_, inputs_, generators_}; }

  void set_inputs(std::vector<Input> inputs) {
    own_inputs_ = std::make_unique<std::vector<Input>>(std::move(inputs));
    inputs_ = *own_inputs_;
  }

  // A private frame's collectives take their results from this log, or else make some up.
  void use_log(CollectiveLog* log) { collective_log_ = log; }
  CollectiveLog* collective_log() const { return collective_log_; }

  // From now on new memory is filled with NaNs, so that a read of what nothing wrote shows.
  void poison() { poison_ = true; }

  // From now on a buffer that has an address here lives there. An empty span ends that.
  void place(std::span<char* const> addresses);

  void bind(BufferId buffer, c10::Storage storage, int64_t base = 0) { bound_[buffer] = {std::move(storage), base}; }
  // Takes over the memory of an op's result, or copies it if the buffer is placed.
  void take_result(BufferId buffer, const c10::Storage& storage);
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
  std::span<const ExternalBuffer> sources_;
  std::span<const Input> inputs_;
  std::unique_ptr<std::vector<Input>> own_inputs_;
  PrivateGenerators* generators_;
  CollectiveLog* collective_log_ = nullptr;
  std::span<char* const> addresses_;
  std::vector<Binding> bound_;
  bool poison_ = false;
};

}  // namespace respool
