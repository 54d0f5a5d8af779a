#pragma once

#include <ATen/core/Tensor.h>

#include "base/numbering.h"
#include "engine/aten/recording.h"

namespace respool {

// Makes a plan's inputs of a call's tensors: one for each storage, covering all the tensors on it.
class InputGrouper {
 public:
  // The tensor must be of a supported kind.
  void add(const at::Tensor& tensor, bool in_object);

  // After the last tensor. Appends all that a plan assumes of their sharing and alignment.
  std::vector<Input> finish(std::vector<int64_t>& key);

 private:
  struct Place {
    int64_t input;
    int64_t begin;  // the byte of its storage
  };

  Numbering storages_;
  std::vector<Input> inputs_;  // until the end, an alignment of 0 means that the address matters
  std::vector<Place> places_;  // by tensor
};

}  // namespace respool
