#pragma once

#include <optional>

#include "bindings/python.h"
#include "engine/refusal.h"

namespace respool {

// Why a call of this C function cannot be skipped, or nothing if all that it reads and changes is guarded.
// A function that is not known to be harmless is refused.
std::optional<Refusal> objection_to(PyObject* builtin);

}  // namespace respool
