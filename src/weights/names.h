#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "weights/checkpoint.h"

namespace respool::weights {

// What a model knows about the names in its checkpoints.
struct Naming {
  std::map<std::string, std::string> renamed;  // from a stored name to the model's
  std::string base_model;                      // the attribute under which a model with a head keeps the rest
};

// The stored tensor for each wanted name, or null. None is given out twice. A name that is stored as it is wanted goes
// before one that differs by a wrapper's prefix or has an older spelling.
std::vector<const StoredTensor*> match_names(std::span<const std::string> wanted, std::span<const StoredTensor> stored,
                                             const Naming& naming);

// The prefix below which a checkpoint has more than half of the wanted names. Empty if there is none, or if any name
// matches without one. Throws if there are two.
std::string find_prefix(std::span<const std::string> wanted, const Checkpoint& checkpoint, const Naming& naming);

}  // namespace respool::weights
