#include "engine/weights/device_budget.h"

#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>

#include "engine/aten/tensors.h"
#include "engine/weights/meters.h"

namespace respool {
namespace {

// The spill runs no op, since it is called while an op is being observed.
stream::Pager::Spill spill_on(c10::Device device) {
  return [device](int64_t bytes) {
    const c10::DeviceGuard guard(device);
    const auto memory = std::make_shared<c10::DataPtr>(c10::GetAllocator(device.type())->allocate(bytes));
    return std::shared_ptr<char>(memory, static_cast<char*>(memory->get()));
  };
}

}  // namespace

DeviceBudget::DeviceBudget(c10::Device device, int64_t bytes, stream::HostTerms host, const TestSettings& settings)
    : device_(device),
      seals_cpu_(settings.seals_cpu),
      budget_(bytes, device.is_cpu() ? make_cpu_meter() : make_cuda_meter(device.index(), settings.reads_driver),
              device.is_cpu() ? stream::make_cpu_link(bytes, settings.faults)
                              : stream::make_cuda_link(device.index(), bytes),
              host, spill_on(device)) {}

stream::Stream DeviceBudget::queue() const {
  if (device_.is_cpu()) return nullptr;
  cuda::Stream current = current_stream(device_of(device_));
  TORCH_CHECK(!cuda::is_capturing(current), "a CUDA graph of your own cannot hold a weight that is under a budget");
  return current;
}

}  // namespace respool
