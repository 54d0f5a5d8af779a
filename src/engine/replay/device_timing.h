#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tape/tape.h"

namespace respool {

// The device's time for one run of each piece of work, in microseconds, on the current stream. The host's time does not
// count, and the device's graphs wait meanwhile.
std::vector<double> time_on_device(Device device, std::span<const std::function<void()>> ways);

}  // namespace respool
