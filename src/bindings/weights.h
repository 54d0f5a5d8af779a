#pragma once

#include "bindings/python.h"

namespace respool {

// Adds `Checkpoint`, `Load` and `commit`, on which python/respool/_weights.py and _meta.py are built.
void add_weight_types(py::module_& module);

}  // namespace respool
