#pragma once

#include <functional>

#include "engine/aten/tensors.h"
#include "frontend/guards/arguments.h"

namespace respool {

using SameTensors = std::function<bool(std::span<const at::Tensor>, std::span<const at::Tensor>)>;

// True if two results have the same structure, values and layouts, and their tensors pass the test. The
// objects of `older` must be the very same in both.
bool same_result(PyObject* ours, PyObject* theirs, const SameTensors& same_tensors = all_same_bits,
                 const FlatArguments* older = nullptr);

}  // namespace respool
