#pragma once

#include <c10/core/Storage.h>

#include "tape/tape.h"

namespace respool {

// `count` test values on a device, made without touching torch's generators. Series 0 of a 16-bit type runs through
// every bit pattern. The others start with special values, arranged so that two series meet in every pair of them.
c10::Storage make_samples(const View& type, int64_t count, int series, Device device);

enum class RowSamples : uint8_t {
  Ordinary,
  Cancelling,  // each row sums to 0, so that a sum is nothing but its rounding errors, which show even in 16 bits
  Stepped,     // each bit of an element's index adds a step, so that joining two threads' moments outweighs their own
  Special,     // with a NaN, an infinity or the like now and then
};

// Test values for a floating-point or complex view at offset 0, of any size. Each series is different.
c10::Storage make_row_samples(const View& view, int64_t row, RowSamples kind, int series, Device device);

}  // namespace respool
