#pragma once

#include <optional>

#include "engine/aten/fallback_reason.h"
#include "frontend/cpython/python.h"

namespace respool {

struct Builtin {
  std::string_view name;
  std::string_view owner;  // the module, or the class of `self`
  PyObject* self;          // null for a plain function
};

// For a PyCFunction.
Builtin identify(PyObject* builtin);

// Why a call of this C function cannot be skipped, or nothing if all that it reads and changes is guarded.
// A function that is not known to be harmless is refused.
std::optional<FallbackReason> fallback_for(PyObject* builtin);

// As `fallback_for`, for an object that calling a class has made, and for reading a property that is written in C.
std::optional<FallbackReason> fallback_for_new(PyObject* made);
std::optional<FallbackReason> fallback_for_property(PyObject* owner, std::string_view name, PyObject* value);

bool clears_autocast_cache(PyObject* builtin);

// True for the function by which Python learns the dispatch keys that its thread has switched on.
bool reads_dispatch_keys(PyObject* builtin);
// Torch's own kernel for autograd calls this to get to an operator's next kernel.
bool passes_op_on(PyObject* builtin);

// The getter that tells the setting of torch or Python which this function reads, or null. A guard can ask it again.
PyObject* getter_for(PyObject* builtin);
PyObject* handled_exception_getter();
// The getter whose answer changes with each `ABC.register`.
PyObject* abc_registry_getter();

// A getter's answer if it needs no argument and gives a plain value, else null.
py::object ask(const py::object& getter);

// Why a call that runs code under torch.compile cannot replay.
FallbackReason under_compiler(Site site = {});

}  // namespace respool
