#pragma once

#include <c10/core/UndefinedTensorImpl.h>

#include <vector>

#include "engine/record/recorder.h"

namespace respool {

// Refuses a recording whose function reaches a tensor's memory outside an op: through `data_ptr`, an accessor or
// `storage`. It watches the tensors that it is given, and the results of the ops.
//
// All three ways ask a virtual method of the TensorImpl. So a watched one is given the virtual table of a subclass that
// adds no field, and that does the same on every thread but this one.
class RawAccessWatch {
 public:
  explicit RawAccessWatch(Recorder& recorder);
  RawAccessWatch(const RawAccessWatch&) = delete;
  RawAccessWatch& operator=(const RawAccessWatch&) = delete;
  ~RawAccessWatch();

  void add(const at::Tensor& tensor);

 private:
  Recorder& recorder_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> watched_;
};

}  // namespace respool
