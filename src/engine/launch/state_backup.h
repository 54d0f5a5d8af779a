#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <span>
#include <vector>

#include "engine/launch/frame.h"
#include "engine/launch/selection.h"
#include "plan/plan.h"

namespace respool {

// The elements of an input or of state that a step overwrites: all of a view, or those that indices pick from it.
struct WrittenPart {
  View view;
  Indexing indexing;
  std::vector<std::optional<View>> indices;
  // Parts that overlap could add up to any size. So from some part on, one copy of the buffer holds their values.
  enum class Source : uint8_t { Own, NewCopy, EarlierCopy };
  Source source = Source::Own;
  int64_t copy_bytes = 0;  // of a new copy

  bool has_mask() const;

  // That saving it takes, with the copies of its indices.
  int64_t bytes() const;
};

// The parts that each step writes. A part that an earlier step has covered is left out.
std::vector<std::vector<WrittenPart>> find_written_parts(const Plan& plan);

// What a run has overwritten and drawn so far. For a plan it holds no tensor of the model's, so a graph can keep one.
class StateBackup {
 public:
  // Call it before the step writes. On a private frame, which is never restored, it only notes where the parts are.
  void save(std::span<const WrittenPart> parts, Frame& frame);

  // Call it before an op writes to this argument, where there is no plan. The backup then holds the tensor's storage.
  void save(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments, const at::Tensor& written);

  // Runs an op that draws from some of these generators.
  bool draw(std::span<const at::Generator> generators, c10::function_ref<bool()> op);

  void append(const StateBackup& later);

  // A generator from which another thread has drawn since stays as it is, or that thread's numbers would come again.
  // Afterwards the backup is empty. Only the parts of a plan need a frame.
  void restore(Frame* frame);

  bool is_empty() const { return saved_.empty() && draws_.empty(); }
  // True if it has saved part of a storage that NumPy or DLPack also reaches.
  bool has_shared_memory(Frame* frame) const;

  // The values that the saved parts have in a frame, on the host.
  std::vector<at::Tensor> read(Frame& frame) const;

 private:
  struct Saved {
    const WrittenPart* part;  // or null, with a target
    at::Tensor target;
    Selection selection;
    at::Tensor values;  // or the bytes of the whole buffer, in a new copy
  };

  struct Draw {
    at::Generator generator;
    at::Tensor before;
    at::Tensor after;
  };

  std::vector<Saved> saved_;
  std::vector<Draw> draws_;
};

}  // namespace respool
