#pragma once

#include <memory>

#include "engine/lower/exactness.h"

namespace respool {

// Runs formulas beside ATen. All kernels of a trial are compiled together. Where rounding to 16 bits could hide a
// difference, an op is also tried in float32.
class Trial {
 public:
  virtual ~Trial() = default;

  // Returns false if the formula has no such variant.
  virtual bool add(size_t owner, const Candidate& candidate, int variant) = 0;

  // Any thread may do this.
  virtual void compile() = 0;

  // The owners of the tests that failed.
  virtual std::vector<size_t> run() = 0;
};

// The trial of pointwise ops: on every value of a 16-bit type, and on special and random values otherwise.
std::unique_ptr<Trial> make_element_trial();

// The trial of all other ops: at their own sizes and strides, on each kind of RowSamples, comparing their statistics
// too.
std::unique_ptr<Trial> make_shape_trial();

// An op as each kind of trial runs it, in buffers 0, 1 and so on. `widen` makes its 16-bit tensors float32.
Op element_form(const Candidate& candidate, bool widen);
Op shape_form(const Candidate& candidate, bool widen);

// Which NaN comes out depends on the order that a compiler gives the operands, in ATen as well.
bool same_but_for_nans(const at::Tensor& a, const at::Tensor& b);

}  // namespace respool
