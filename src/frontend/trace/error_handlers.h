#pragma once

#include <vector>

#include "frontend/cpython/python.h"

namespace respool {

// By instruction: whether it matters to this code if an error comes there, or before it. That is so under an `except`
// or a `with`, under a `finally` that can tell an error from a return, and in the body of any `finally`.
std::vector<bool> find_handled_instructions(PyCodeObject* code);

}  // namespace respool
