#include "engine/replay/native_kernel.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "engine/aten/tensors.h"
#include "engine/record/recorder.h"
#include "engine/replay/replayer.h"
#include "engine/replay/verify.h"

namespace respool {
namespace {

constexpr int64_t kReplaysThatRepay = 1024;  // compiling a kernel
constexpr int64_t kPlansPerDoubling = 16;

std::atomic<int64_t> unrepaid_plans = 0;

// Sizes are compiled in. Where shapes keep changing, each has to come more and more often to get a plan.
int64_t calls_before_planning() { return int64_t{2} << std::clamp<int64_t>(unrepaid_plans / kPlansPerDoubling, 0, 9); }

// A finalizer that ran in the middle of the definition may have left its own ops on the tape.
bool is_self_contained(const Recording& recording) {
  return recording.generators.empty() && std::ranges::none_of(recording.tape.buffers, [](const Buffer& buffer) {
           return buffer.kind == Buffer::Kind::State;
         });
}

Processor processor_of(c10::Device device) {
  using enum Processor::Kind;
  if (!device.is_cuda()) return {device.is_cpu() ? Cpu : Other};
  return device_of(device).is_cuda() ? Processor{Cuda, cuda::architecture(device.index())} : Processor{Hip};
}

}  // namespace

Demand demand_of(std::span<const at::Tensor> tensors) {
  Demand demand{processor_of(tensors[0].device())};
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    demand.dtypes |= bit_of(dtype_of(c10::toRealValueType(tensor.scalar_type())));
    demand.needs_grad |= tensor.requires_grad() && c10::GradMode::is_enabled();
  }
  return demand;
}

void NativeKernel::reset_patience() { unrepaid_plans = 0; }

at::Tensor NativeKernel::run(std::span<const Input> inputs, Definition definition) {
  if (const Program* ready = program()) {
    Frame frame = ready->frame(inputs);
    if (ready->has_hidden_aliases(inputs) || !ready->run(frame).done()) return definition();
    if (++replays_ == kReplaysThatRepay) --unrepaid_plans;
    return frame.tensor(ready->outputs()[0]);
  }
  const std::unique_lock lock(preparing_, std::try_to_lock);
  if (!lock || Replayer::caller_is_capturing(device_of(inputs[0].storage.device()))) return definition();
  ++calls_;
  if (stage_ == Stage::New) return record(inputs, definition);
  return stage_ == Stage::Recorded && calls_ >= calls_before_planning() ? plan(inputs, definition) : definition();
}

at::Tensor NativeKernel::record(std::span<const Input> inputs, Definition definition) {
  Recorder recorder(inputs, [] { return Site{}; });
  at::Tensor result = definition();
  recorder.stop();
  recorder.add_output(result);
  if (recorder.fallback_reason()) {
    fail(recorder.fallback_reason()->reason);
  } else if (is_self_contained(recorder.recording())) {
    recording_ = recorder.take();
    stage_ = Stage::Recorded;
  }
  return result;
}

at::Tensor NativeKernel::plan(std::span<const Input> inputs, Definition definition) {
  ++unrepaid_plans;
  stage_ = Stage::New;  // should the definition be interrupted
  try {
    program_.emplace(std::move(recording_), PlanOptions{});
    TORCH_CHECK(program_->fusion_problem().empty(), program_->fusion_problem());
  } catch (const std::exception& error) {
    fail(summary_of(error));
    return definition();
  }
  at::Tensor expected;
  const auto compare = [&](Frame& frame) { return same_bits(frame.tensor(program_->outputs()[0]), expected); };
  const Verdict verdict = verify(
      *program_, inputs, [&] { expected = definition(); }, compare,
      [](c10::function_ref<void()> dry_run) { dry_run(); });
  if (verdict.has_passed()) {
    stage_ = Stage::Ready;
  } else {
    fail(verdict.failure ? verdict.failure->reason : "its ops depend on a value");
  }
  return verdict.has_diverged ? definition() : expected;
}

void NativeKernel::fail(std::string problem) {
  problem_ = std::move(problem);
  stage_ = Stage::Failed;
}

}  // namespace respool
