#pragma once

#include <c10/core/Storage.h>

#include "tape/tape.h"

namespace respool {

// `count` test values on a device, made without touching torch's generators. Series 0 of a 16-bit type runs through
// every bit pattern. The others start with special values, arranged so that two series meet in every pair of them.
c10::Storage make_samples(const View& type, int64_t count, int series, Device device);

}  // namespace respool
