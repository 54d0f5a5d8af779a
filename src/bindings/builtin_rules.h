#pragma once

#include <optional>

#include "bindings/python.h"
#include "engine/refusal.h"

namespace respool {

// Why a call of this C function cannot be skipped, or nothing if all that it reads and changes is guarded.
// A function that is not known to be harmless is refused.
std::optional<Refusal> objection_to(PyObject* builtin);

// True for clocks, random sources and printing.
bool reaches_the_world(PyObject* builtin);

// True for the function by which Python learns the dispatch keys that its thread has switched on.
bool reads_dispatch_keys(PyObject* builtin);

// True for a function that tells one of torch's or Python's settings. A guard can ask it again.
bool is_getter(PyObject* builtin);

// A getter's answer if it needs no argument and gives a plain value, else null.
py::object ask(const py::object& getter);

}  // namespace respool
