#pragma once

#include <optional>

#include "kernels/kernel.h"

namespace respool {

// softmax(query x key^T * scale + mask) x value. Each tensor is [batch, heads, rows, columns]. The keys and values may
// have fewer heads, and the mask has all of its sizes.
struct AttentionOperands {
  View query;
  View key;
  View value;
  std::optional<View> mask;
  View result;
  double scale = 1;
  bool is_causal = false;  // query i sees the keys up to i
};

// The kernels that could run it on CUDA from compute capability 8.0 on. None if it is large, since each 16 queries read
// all keys.
std::vector<Kernel> attention_kernels(const AttentionOperands& operands);

// What a load of an attention kernel runs over.
Dims sizes_of_operand(const Kernel& attention, size_t load);

}  // namespace respool
