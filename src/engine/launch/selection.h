#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

#include "tape/view.h"

namespace respool {

// How an op picks the elements that it writes of its first argument, as a cache's update does. The others may be
// another thread's to write.
struct Indexing {
  int position = -1;                   // of the argument with the indices; -1 if the op writes all elements
  int64_t skipped_dims = 0;            // before the one that the first index runs along
  std::optional<int64_t> scatter_dim;  // with it, the one index is read as `scatter_` reads it
  bool broadcasts_mask = false;        // the one index is read as `masked_fill_` reads it

  static Indexing of(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments, int64_t rank);
};

// Some elements of a tensor: all, or those that copies of an op's indices pick.
class Selection {
 public:
  explicit Selection(const Indexing& indexing = {});

  // An undefined tensor stands for all of a dimension.
  void add_index(const at::Tensor& index);

  // Reading through a mask would wait for the device, so that gives all elements, and `write` applies the mask.
  at::Tensor read(const at::Tensor& whole) const;
  void write(const at::Tensor& whole, const at::Tensor& values) const;

 private:
  Indexing indexing_;
  c10::List<std::optional<at::Tensor>> indices_;
  bool has_mask_ = false;
};

// The same elements as integers, for which every indexing op has a kernel.
View as_integers(View view);

}  // namespace respool
