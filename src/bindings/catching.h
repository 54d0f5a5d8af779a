#pragma once

#include <set>
#include <vector>

#include "bindings/python.h"

namespace respool {

using Lines = std::set<std::pair<int32_t, int32_t>>;  // each with its file first

// The instructions of a code object at which one of its own handlers may catch an op's error.
class Catching {
 public:
  Catching() = default;
  explicit Catching(PyCodeObject* code);

  // Needs no GIL.
  bool covers(int offset) const;

 private:
  std::vector<std::pair<int, int>> ranges_;  // of byte offsets, without the second
};

}  // namespace respool
