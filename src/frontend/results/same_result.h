#pragma once

#include <functional>

#include "engine/aten/tensors.h"
#include "frontend/cpython/python.h"

namespace respool {

// True if two results have the same structure, values and layouts, and each pair of tensors passes the test.
bool same_result(PyObject* ours, PyObject* theirs,
                 const std::function<bool(const at::Tensor&, const at::Tensor&)>& same_tensor = same_bits);

}  // namespace respool
