#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <span>
#include <vector>

#include "engine/launch/frame.h"
#include "plan/plan.h"

namespace respool {

// The elements of an input or of state that a step overwrites: all of a view, or those that indices pick from it.
struct WrittenPart {
  View view;
  std::vector<std::optional<View>> indices;  // by dimension, as for `index_put_`
  std::optional<int64_t> scatter_dim;        // with it, the one index is read as `scatter_` reads it
  bool broadcasts_mask = false;              // the one index is read as `masked_fill_` reads it

  // Reading through a mask would wait for the device, so such a part is saved whole, and restored through the mask.
  bool has_mask() const;

  // That saving it takes, with the copies of its indices.
  int64_t bytes() const;
};

// The parts that each step writes. A part that an earlier step has covered is left out.
std::vector<std::vector<WrittenPart>> find_written_parts(const Plan& plan);

// What a run has overwritten and drawn so far. It holds no tensor of the model's, so a graph can keep one.
class StateBackup {
 public:
  // Call it before the step writes. On a private frame, which is never restored, it only notes where the parts are.
  void save(std::span<const WrittenPart> parts, Frame& frame);

  // Runs an op that draws from some of these generators.
  bool draw(std::span<const at::Generator> generators, c10::function_ref<bool()> op);

  void append(const StateBackup& later);

  // A generator from which another thread has drawn since stays as it is, or that thread's numbers would come again.
  void restore(Frame& frame) const;

  // The values that the saved parts have in a frame, on the host.
  std::vector<at::Tensor> read(Frame& frame) const;

 private:
  struct Saved {
    const WrittenPart* part;
    c10::List<std::optional<at::Tensor>> indices;
    at::Tensor values;

    at::Tensor read(Frame& frame) const;
    void write(Frame& frame) const;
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
