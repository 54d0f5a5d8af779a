#pragma once

#include <ATen/core/Tensor.h>
#include <respool/export.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace respool {

using Tensors = std::vector<at::Tensor>;

// The parameters and buffers of a torch::nn::Module, as they are at each call. The module must outlive the result.
template <typename Module>
std::function<Tensors()> state_of(const Module& module) {
  return [&module] {
    Tensors state = module.parameters();
    for (at::Tensor& buffer : module.buffers()) state.push_back(std::move(buffer));
    return state;
  };
}

// A function of tensors that is recorded, fused and replayed, with the bits of the function itself. Each kind of call
// runs the function three times, and replays from the fourth on. Any number of threads may call it.
//
// respool cannot look into C++. The function must do nothing but call ATen's ops, and which ops it calls must follow
// from its arguments, torch's modes, the values that it reads with `item()`, and its guards.
class RESPOOL_API Accelerated {
 public:
  using Function = std::function<Tensors(const Tensors&)>;

  // Both functions are called on every call.
  struct Guards {
    // The tensors that the function uses besides its arguments. If it uses any other, it runs eager.
    std::function<Tensors()> state;
    // All else that the function depends on, such as flags and counts.
    std::function<std::vector<int64_t>()> key;
  };

  struct Explanation {
    int64_t calls = 0;
    int64_t replayed_calls = 0;
    int64_t plans = 0;
    // These four describe the plan that was used last.
    int64_t ops = 0;
    int64_t steps = 0;
    int64_t fused_kernels = 0;
    bool uses_graph = false;
    // Why calls run eager, or why that plan has no fused kernels or no graph. Empty if there is no such cause.
    std::string reason;
  };

  explicit Accelerated(Function function, Guards guards = {});
  Accelerated(Accelerated&&) noexcept;
  Accelerated& operator=(Accelerated&&) noexcept;
  ~Accelerated();

  // What the function throws reaches the caller unchanged.
  Tensors operator()(const Tensors& arguments) const;

  Explanation explain() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace respool
