#pragma once

#include <vector>

#include "frontend/cpython/python.h"

namespace respool {

// The entries that are taken off submodules during their root's cooldown, so that calls of those cost nothing.
class DetachedEntries {
 public:
  // False if the module has no entry, or one that wraps another replacement of its call.
  bool detach(PyObject* module);
  void attach_all();

  const std::vector<py::object>& entries() const { return entries_; }

 private:
  std::vector<py::object> entries_;
};

}  // namespace respool
