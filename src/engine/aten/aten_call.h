#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "engine/aten/autocast.h"
#include "tape/tape.h"

namespace respool {

// The thread's state under which an op's kernel ran. The ops that the kernel calls in turn depend on it.
struct OpMode {
  c10::DispatchKeySet included;
  c10::DispatchKeySet excluded;
  bool inference = false;
  bool grad = false;
  std::array<c10::ScalarType, kAutocastDevices.size()> autocast_types{};

  static OpMode current();
  // The current mode as a kernel sees it: below the recorder and autograd.
  static OpMode of_kernel();
  void enter() const;
  bool operator==(const OpMode&) const = default;
};

// Computes an operator's first result in its place, from its arguments.
struct Algorithm {
  std::string name;
  std::function<at::Tensor(const torch::jit::Stack&)> run;
};

// An ATen operator with its arguments. Tensors are holes, filled from the views of the tape's op.
struct AtenCall final : Call {
  struct Hole {
    enum class Shape : uint8_t { Tensor, List, OptionalList };
    size_t position;
    Shape shape;
    std::vector<int> args;  // indices into Op::args; -1 for None in a list
    bool operator==(const Hole&) const = default;
  };

  explicit AtenCall(c10::OperatorHandle handle) : handle(std::move(handle)), mode(OpMode::of_kernel()) {}
  bool same_as(const Call& other) const override;
  size_t hash() const override;

  // The hole at a position of the schema, or null if a plain value is there.
  const Hole* hole_at(size_t position) const;

  // Calls the operator under its mode. `tensor` makes the argument of an index.
  torch::jit::Stack invoke(c10::function_ref<at::Tensor(int)> tensor) const;

  c10::OperatorHandle handle;
  OpMode mode;
  torch::jit::Stack arguments;  // a number that torch wrapped in a tensor stays here
  std::vector<Hole> holes;
  std::vector<bool> requires_grad;             // by arg: even without grad, it decides how matmul folds its batches
  torch::jit::Stack values;                    // the results that are not tensors
  at::Tensor contents;                         // the result, if Python read all of it
  std::shared_ptr<const Algorithm> algorithm;  // only in a plan; may be null
};

inline const AtenCall& aten_call(const Op& op) { return static_cast<const AtenCall&>(*op.call); }

// Empty for an op that runs as ATen would run it.
inline std::string_view algorithm_name(const Op& op) {
  const auto& algorithm = aten_call(op).algorithm;
  return algorithm ? algorithm->name : std::string_view();
}

// The op with only its first result.
Op with_algorithm(Op op, Algorithm algorithm);

// Equality in which floats are compared by their bits.
bool same_value(const c10::IValue& a, const c10::IValue& b);

// Splits results into tensors, with those of lists in order, and other values.
void split_results(c10::ArrayRef<c10::IValue> results, c10::SmallVectorImpl<at::Tensor>& tensors,
                   torch::jit::Stack& values);

}  // namespace respool
