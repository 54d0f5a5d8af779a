#include "engine/replay/tuning.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <array>

#include "base/background.h"
#include "cuda/blas.h"
#include "engine/aten/modes.h"
#include "engine/aten/tensors.h"
#include "engine/lower/verdicts.h"

namespace respool {

bool Tuning::has_room(Device device, int64_t bytes) const {
  return budget ? budget->budget().make_room(bytes, 0) : cuda::free_bytes(device.index) > 4 * bytes;
}

// With all that cuBLAS's choice of a kernel may depend on: another kernel may differ in only one value of a thousand.
std::string Tuning::question(std::string_view topic, const Tape& tape, const std::vector<Step>& steps,
                             Device device) const {
  std::vector<int64_t> settings{static_cast<int64_t>(form), static_cast<int64_t>(precision),
                                static_cast<int64_t>(cuda::blas_version()), cuda::limits(device.index).processors};
  append_kernel_settings(settings);
  append_device_settings(device, settings);
  std::string text;
  for (const Step& step : steps) {
    text += step.kernel ? " kernel" : ' ' + question_about(tape.ops[step.op]);
    for (const View& view : step.kernel ? std::vector<View>() : tape.ops[step.op].args)
      settings.push_back(view.begin_byte() % 16);
  }
  return c10::str(topic, c10::IntArrayRef(settings), text);
}

Tuning::Form form_from_environment() {
  constexpr std::array<std::string_view, 5> kNames{"", "aten", "wgmma", "mma", "library"};
  const char* value = std::getenv("RESPOOL_MATMULS");
  const auto* found = std::ranges::find(kNames, value ? value : "");
  TORCH_CHECK(found != kNames.end(), "RESPOOL_MATMULS must be aten, wgmma, mma or library, and is ", value);
  return static_cast<Tuning::Form>(found - kNames.begin());
}

int attempt_trial(Device device, c10::function_ref<int()> trial) {
  background_checkpoint();
  const c10::DeviceGuard guard(torch_device(device));
  cuda::use_device(device.index);
  int verdict = -1;
  try {
    verdict = trial();
  } catch (const c10::Error&) {
  } catch (const cuda::Error&) {  // a launch that this device does not take
  }
  synchronize(device);  // which gives the trial's memory back
  return verdict;
}

}  // namespace respool
