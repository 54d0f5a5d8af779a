#pragma once

#include <vector>

#include "frontend/cpython/python.h"

namespace respool {

// While it lives, reports the calls of some C functions to the calling thread's listener, also those that C code makes.
class FunctionWatch {
 public:
  explicit FunctionWatch(std::vector<py::object> functions);
  FunctionWatch(const FunctionWatch&) = delete;
  FunctionWatch& operator=(const FunctionWatch&) = delete;
  ~FunctionWatch();

 private:
  std::vector<py::object> functions_;
};

}  // namespace respool
