#pragma once

#include "frontend/cpython/python.h"

namespace respool {

// Adds what respool.kernels needs: dispatch, the registry and the thread's policy.
void add_named_kernels(py::module_ module);

}  // namespace respool
