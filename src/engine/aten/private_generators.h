#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <vector>

namespace respool {

at::Tensor state_of(at::Generator generator);

// Copies of generators, from which ops draw in their place, so that a dry run moves none that other threads see.
class PrivateGenerators {
 public:
  explicit PrivateGenerators(std::span<const at::Generator> shared);

  // Sets each copy back to the state in which it was made.
  void rewind();

  // Runs an op. The recorder's fallback hands that op, and each that its kernel calls, to `redispatch`.
  bool draw(c10::function_ref<bool()> op);

  // The generators of the op that this thread is running through `draw`, or null.
  static PrivateGenerators* current();

  // Throws if the op can only draw from a shared generator.
  void redispatch(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack& stack);

  // True if each shared generator is now where its copy is.
  bool match_shared() const;

 private:
  struct Copy {
    at::Generator shared;
    at::Generator own;
    at::Tensor start;
  };

  at::Generator copy_of(const at::Generator& generator) const;
  void run_cuda_dropout(torch::jit::Stack& stack) const;

  std::vector<Copy> copies_;
};

}  // namespace respool
