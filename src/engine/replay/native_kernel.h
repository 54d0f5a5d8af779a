#pragma once

#include <atomic>
#include <mutex>

#include "dispatch/eligibility.h"
#include "engine/replay/program.h"

namespace respool {

// How many signatures a front end keeps a NativeKernel for.
inline constexpr size_t kMaxNativeKernels = 512;

// What a named kernel's call asks of an implementation. The first tensor is defined, and the others are on its device.
Demand demand_of(std::span<const at::Tensor> tensors);

// The native family's implementation of a named kernel, for one signature: the kernel's definition in ATen's ops,
// recorded on one call, planned and compared with the definition on a later one, and replayed from then on.
// Any number of threads may run it. It keeps no tensor alive.
class NativeKernel {
 public:
  using Definition = c10::function_ref<at::Tensor()>;

  // The definition's result, which comes from the definition itself until there is a plan.
  at::Tensor run(std::span<const Input> inputs, Definition definition);

  // Null until the plan is verified.
  const Program* program() const { return stage_ == Stage::Ready ? &*program_ : nullptr; }
  int64_t replays() const { return replays_; }
  // Why this signature will never have a plan, or null.
  const std::string* problem() const { return stage_ == Stage::Failed ? &problem_ : nullptr; }

  // Forgets the plans that never paid for their making, which make later ones wait for more calls.
  static void reset_patience();

 private:
  enum class Stage : uint8_t { New, Recorded, Ready, Failed };

  at::Tensor record(std::span<const Input> inputs, Definition definition);
  at::Tensor plan(std::span<const Input> inputs, Definition definition);
  void fail(std::string problem);

  std::atomic<Stage> stage_ = Stage::New;
  std::atomic<int64_t> replays_ = 0;
  std::mutex preparing_;
  int64_t calls_ = 0;  // before there was a plan
  Recording recording_;
  std::optional<Program> program_;
  std::string problem_;
};

}  // namespace respool
