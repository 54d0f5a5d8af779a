#include "engine/replay/background_program.h"

#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <map>

#include "engine/aten/tensors.h"
#include "engine/lower/exactness.h"
#include "engine/lower/lowering.h"
#include "plan/passes.h"

namespace respool {
namespace {

std::optional<Device> gpu_of(const Tape& tape) {
  const auto found = std::ranges::find_if(tape.buffers, [](const Buffer& buffer) { return buffer.device.is_cuda(); });
  return found == tape.buffers.end() ? std::nullopt : std::optional(found->device);
}

c10::Stream background_stream(Device device) {
  static auto* const streams = new std::map<int, cuda::Stream>;  // only the background thread comes here
  cuda::use_device(device.index);
  cuda::ignore_others_captures();
  cuda::Stream& stream = (*streams)[device.index];
  if (!stream) stream = cuda::create_stream();
  return torch_stream(device, stream);
}

c10::OptionalStreamGuard own_stream_for(const Tape& tape) {
  const std::optional<Device> gpu = gpu_of(tape);
  return c10::OptionalStreamGuard(gpu ? std::optional(background_stream(*gpu)) : std::nullopt);
}

Program make_on_own_stream(Recording recording, PlanOptions options) {
  const c10::NoGradGuard no_grad;
  const c10::OptionalStreamGuard own_stream = own_stream_for(recording.tape);
  return {std::move(recording), std::move(options)};
}

}  // namespace

bool has_room_in_background(const Tape& tape) {
  constexpr int64_t kMargin = 4;
  constexpr int64_t kLargestBuffersAtOnce = 8;  // in the trial of a convolution
  const std::optional<Device> gpu = gpu_of(tape);
  if (!gpu) return true;
  int64_t largest = 0;
  for (const Buffer& buffer : tape.buffers) largest = std::max(largest, buffer.is_external() ? 0 : buffer.bytes);
  return cuda::free_bytes(gpu->index) > kMargin * std::max(trial_bytes(tape), kLargestBuffersAtOnce * largest);
}

Pending<Program> make_program_in_background(Recording recording, PlanOptions options) {
  return Pending<Program>([recording = std::move(recording), options = std::move(options)]() mutable {
    return make_on_own_stream(std::move(recording), std::move(options));
  });
}

Pending<void> try_formulas_in_background(Tape tape) {
  return Pending<void>([tape = std::move(tape)]() mutable {
    if (!has_room_in_background(tape)) return;
    const c10::NoGradGuard no_grad;
    const c10::OptionalStreamGuard own_stream = own_stream_for(tape);
    const ReplayScope scope;
    remove_dead_ops(tape);
    fold_constants(tape);
    FailedTrials failed;  // the plan finds their verdicts
    lower(tape, failed, [](const Lowerings&) {});
  });
}

Pending<void> prepare_kernels_in_background(Recording recording, PlanOptions options) {
  return Pending<void>([recording = std::move(recording), options = std::move(options)]() mutable {
    if (has_room_in_background(recording.tape)) make_on_own_stream(std::move(recording), std::move(options));
  });
}

}  // namespace respool
