#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "weights/stored_tensor.h"

// The safetensors format: a file's header, the index of a sharded checkpoint, and a config's choice among files.
namespace respool::weights {

// The official reader has the same limit for a header.
inline constexpr uint64_t kMaxJsonBytes = 100'000'000;

// The tensors in the order of their bytes, which are checked to fill the rest of the file exactly.
std::vector<StoredTensor> read_safetensors(const File& file);

// The shard of each tensor, as a path below the index's folder.
std::map<std::string, std::string> read_index(const File& file);

// The file that a config.json names in `transformers_weights`, as a path below its folder.
std::optional<std::string> read_named_weights(const File& config);

}  // namespace respool::weights
