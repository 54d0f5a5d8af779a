#pragma once

#include <c10/core/GradMode.h>

#include "base/numbering.h"
#include "engine/aten/aten_call.h"
#include "engine/record/buffer_table.h"
#include "engine/record/packed_tape.h"
#include "engine/record/uninitialized.h"

namespace respool {

FallbackReason unknown_operator(const c10::OperatorHandle& handle);

// Turns calls of ATen ops into the ops of a recording. Throws FallbackReason.
class TapeWriter {
 public:
  // An op whose kernel has yet to run.
  struct Pending {
    Op op;
    std::shared_ptr<AtenCall> call;
    c10::SmallVector<at::Tensor, 4> tensors;  // by arg
    Numbering numbers;                        // of `tensors`
    std::vector<bool> is_written;             // by arg
  };

  explicit TapeWriter(std::span<const Input> inputs) : buffers_(recording_, inputs) {}

  Pending begin(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments, Site site);
  void finish(Pending pending, c10::ArrayRef<c10::IValue> results);

  // These bracket a composite op, which is recorded as the ops that it calls, unless another such op calls it.
  void begin_composite();
  void finish_composite(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> results);

  // A tensor that torch.tensor made from Python data, outside the dispatcher.
  void add_literal(const at::Tensor& tensor, Site site);
  // `contents` are the values that the tensor stands for in a mock run, and undefined otherwise.
  void add_read(const at::Tensor& tensor, at::Tensor contents, Site site);
  void add_cached_cast(const at::Tensor& weight, c10::ScalarType type, const at::Tensor& result, Site site);
  // A cast that the call's own autocast block would take from its cache, if it had made it before.
  void note_cacheable_cast(const at::Tensor& weight, Site site);
  size_t add_output(const at::Tensor& tensor);

  // Nothing for a tensor on a storage that no op has touched.
  std::optional<View> find(const at::Tensor& tensor);
  bool is_temporary(const at::Tensor& tensor);
  // The ops on the tape so far.
  size_t size() const { return size_; }
  // True once an op has changed the layout of a tensor on an input or on state.
  bool has_reshaped_older() const { return has_reshaped_older_; }

  // Call these only after the last op: they unpack the PackedTape.
  const Recording& recording();
  Recording take();

 private:
  int add_argument(Pending& pending, const at::Tensor& tensor, bool written);
  void add_generator(const Op& op);

  Recording recording_;  // without the ops and constants that are packed
  PackedTape packed_;
  BufferTable buffers_;
  UninitializedBuffers uninitialized_;
  std::vector<BufferId> written_state_;             // in the order of the writes
  std::vector<std::ptrdiff_t> writes_before_cast_;  // by buffer: the count at its first cacheable cast, or -1
  size_t size_ = 0;
  bool has_reshaped_older_ = false;
  bool caller_has_grad_ = c10::GradMode::is_enabled();
};

}  // namespace respool
