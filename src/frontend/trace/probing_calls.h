#pragma once

#include "frontend/cpython/python.h"

// Libraries ask on every call whether a package is installed, what the environment says, or for a lock on a table.
// A guard asks again.
namespace respool {

// For a frame that has just been entered: if it is that of `importlib.util.find_spec` for a top-level package that is
// not imported, the getter that tells whether the package is absent. Otherwise null.
PyObject* getter_for_frame(PyFrameObject* frame);
// Where that function looks now.
py::list import_paths();

// True for the C function that begins `with lock:`.
bool is_start_of_lock(PyObject* builtin);
// For the C function that ends `with lock:`, the getter that tells whether the lock is free. Otherwise null.
PyObject* getter_for_end_of_lock(PyObject* builtin);

// Gives another number whenever the C library's environment has changed.
PyObject* environment_getter();

}  // namespace respool
