#pragma once

#include "weights/stored_tensor.h"

namespace respool::weights {

// The tensors of a GGUF file in the order of their bytes, with their shapes as torch has them.
std::vector<StoredTensor> read_gguf(const File& file);

}  // namespace respool::weights
