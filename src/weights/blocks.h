#pragma once

#include <span>

#include "weights/element_type.h"

// GGUF's types, most of which pack a block of values with the scales that they share.
namespace respool::weights {

// The type that GGUF gives this number, or null.
const ElementType* gguf_type(int64_t number);

bool can_unpack(const ElementType& type);

// Writes the values of whole blocks.
void unpack(const ElementType& type, std::span<const char> blocks, float* to);

}  // namespace respool::weights
