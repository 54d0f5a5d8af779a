#pragma once

#include "weights/checkpoint.h"
#include "weights/names.h"
#include "weights/scales.h"

// Decides, before anything is allocated, where each of a model's tensors gets its values.
namespace respool::weights {

enum class Role : uint8_t {
  State,          // a parameter or buffer in the state dict
  OptionalState,  // one that checkpoints may lack
  Unsaved,        // a buffer that is not in the state dict
  Attribute,      // a plain attribute, which only follows the storage that it views
};

// One name under which a model holds a tensor. Offsets and strides count elements.
struct Slot {
  std::string name;
  Role role = Role::State;
  bool is_parameter = true;
  bool has_values = false;  // it is not on the meta device
  bool can_untie = true;    // no other name leads to the same attribute of the same module
  bool is_read = true;      // not if the model's own code is to load it, or if it only follows a storage
  bool is_needed = true;    // a strict load fails without its values
  bool is_aliased = false;  // a tensor that is no slot views its storage
  bool is_tile = false;     // with the other tiles of its storage it fills a dense tensor, each element once
  const ElementType* packing = nullptr;  // the type of GGUF's that its bytes are declared to hold
  const void* storage = nullptr;
  ElementType type{};  // `bits` are those of one element of the model's, packed or not
  int64_t offset = 0;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
};

enum class Fate : uint8_t {
  Read,
  Untied,   // read into a storage of its own, since the checkpoint gives its tie other values
  Shared,   // its bytes are read under other names
  Kept,     // it keeps the values that it has
  Unfilled  // it stays on the meta device
};

// What a tensor gets of a stored one.
enum class Form : uint8_t {
  Values,
  Bytes,    // it stays packed
  Decoded,  // its blocks are unpacked, or its scale is applied
};

struct Source {
  Fate fate = Fate::Kept;
  const StoredTensor* tensor = nullptr;  // if it is read or untied
  bool overlaps = false;                 // another tensor is read into some of its bytes, and might disagree
  Form form = Form::Values;
  const Scale* scale = nullptr;
};

struct Assignment {
  std::vector<Source> sources;  // by slot
  std::vector<const StoredTensor*> unused;
  std::set<const StoredTensor*> packed;  // those that the model's own code is to load, and as bytes
};

// Throws if a shape or type does not fit, and under `strict` if the model would lack a value.
Assignment assign(std::span<const Slot> slots, const Checkpoint& checkpoint, const Naming& naming, bool strict);

// How the model's own code gets the stored tensors of these names. Blocks are unpacked unless the model has them
// packed, and scales are left to that code. Throws if one would not reach it beside its weight.
std::vector<Source> hand_over(const Names& names, const Checkpoint& checkpoint, const Assignment& assignment);

}  // namespace respool::weights
