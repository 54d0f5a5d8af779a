#pragma once

#include <cstdint>
#include <vector>

#include "tape/dtype.h"

namespace respool {

using Dims = std::vector<int64_t>;
using BufferId = int32_t;

// A tensor as the tape sees it: a strided window on a buffer. View ops therefore never appear on the tape.
struct View {
  BufferId buffer = -1;
  DType dtype = DType::Other;
  int8_t native_type = 0;  // torch's ScalarType; opaque here
  int8_t item_size = 1;
  int64_t offset = 0;  // in elements, like the strides
  Dims sizes;
  Dims strides;

  int64_t numel() const;
  int64_t begin_byte() const { return offset * item_size; }
  int64_t end_byte() const;
  bool operator==(const View&) const = default;
};

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t product(const Dims& sizes);

// The elements from the first to one past the last that a layout reaches; 0 if it is empty.
int64_t extent(const Dims& sizes, const Dims& strides);

Dims contiguous_strides(const Dims& sizes);

// True if each stride steps over all the smaller ones, which proves that no element is reached twice.
bool is_nested(const Dims& sizes, const Dims& strides);

}  // namespace respool
