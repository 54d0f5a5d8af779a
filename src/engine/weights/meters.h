#pragma once

#include <memory>

#include "stream/meter.h"

namespace respool {

// Reads torch's allocator and the driver.
std::unique_ptr<stream::Meter> make_cuda_meter(int device, bool reads_driver);
// The CPU's allocator keeps no count, so this one follows the results of the calling thread's ops.
std::unique_ptr<stream::Meter> make_cpu_meter();

}  // namespace respool
