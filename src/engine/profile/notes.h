#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/DimVector.h>

#include "plan/plan.h"

namespace at {
class Tensor;
}

namespace respool {

// What a profile knows about one of its marks.
struct Note {
  enum class Kind : uint8_t {
    Scope,  // a call, a module, a signpost, or an op that did no work
    Op,     // it ran eager
    Step,
    Graph,  // the launch of a CUDA graph
    Wait,   // for a weight under a budget
  };
  struct Operand {
    c10::ScalarType type;
    c10::DimVector sizes;
    int64_t bytes;  // of its distinct elements
  };

  Kind kind = Kind::Scope;
  std::string name;
  Site site;
  c10::SmallVector<int32_t, 2> scopes;  // ScopePaths; a fused kernel can have several
  std::vector<Operand> inputs;
  std::vector<Operand> results;
  int64_t bytes = 0;           // that a fused kernel moves
  double flops = 0;            // of a matmul of respool's
  const void* plan = nullptr;  // of a step or a graph
  int32_t caller = -1;         // the scope that the plan is run from
  size_t step = 0;             // a graph's first
  Schedule slots;              // of a graph's steps
};

// "fused_add_relu": the kernel's ops, each once.
std::string fused_name(const Kernel& kernel, const Tape& tape);

Note::Operand operand_of(const at::Tensor& tensor);

// `scope` is where the plan is being run from.
Note note_of_step(const Plan& plan, size_t step, int32_t scope);

}  // namespace respool
