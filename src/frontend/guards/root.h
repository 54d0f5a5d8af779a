#pragma once

#include "frontend/cpython/python.h"

namespace respool {

// An object from which a call's state is reached.
struct Root {
  PyObject* object;
  const char* name;
};

}  // namespace respool
