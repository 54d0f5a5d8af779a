#pragma once

#include <functional>

#include "engine/aten/tensors.h"
#include "frontend/guards/arguments.h"

namespace respool {

// True if two results have the same structure, values and layouts, and each pair of tensors passes the test. The
// objects of `older` must be the very same in both.
bool same_result(PyObject* ours, PyObject* theirs,
                 const std::function<bool(const at::Tensor&, const at::Tensor&)>& same_tensor = same_bits,
                 const FlatArguments* older = nullptr);

}  // namespace respool
