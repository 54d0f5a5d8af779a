#pragma once

#include <map>
#include <set>
#include <span>

#include "weights/stored_tensor.h"

// An 8-bit float converts without complaint, but means nothing without its scale.
namespace respool::weights {

struct Scale {
  StoredTensor tensor;
  std::vector<int64_t> blocks;  // by axis, how many of the weight's values share a factor; empty if all do
  std::string refusal;          // why it cannot be applied
};

// What a module stores about its quantisation. All names are the file's, so no renaming parts a weight from its scale.
struct Companions {
  std::vector<StoredTensor> tensors;
  std::map<std::string, Scale> scales;  // by weight
};

using Names = std::set<std::string>;

// All up to and with the last dot.
inline std::string_view module_of(std::string_view name) { return name.substr(0, name.rfind('.') + 1); }

// Gives the tensors of 8 bits or fewer, and those in blocks, their companions.
void link_companions(std::span<StoredTensor> tensors);

// The scale to apply to a tensor, or null if it needs none or the model has `taken` it. Throws if the model lacks a
// companion that cannot be done without.
const Scale* scale_for(const StoredTensor& tensor, const ElementType& wanted, const Names& taken);

// Whether a tensor only says how scaled weights were to be computed with, which is void once their scales are applied.
bool describes_scaling(const StoredTensor& tensor);

// Multiplies the values of `weight` from its element `first` on by the scale's `factors`.
void apply_scale(const StoredTensor& weight, const Scale& scale, std::span<const float> factors, int64_t first,
                 std::span<float> values);

}  // namespace respool::weights
