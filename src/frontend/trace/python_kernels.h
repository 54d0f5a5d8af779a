#pragma once

#include "frontend/cpython/python.h"

namespace respool {

// A function that gives another number whenever Python has registered or removed a kernel since the first call of this.
PyObject* kernel_registrations_getter();

// What torch.library.custom_op has made for a name such as "mylib::scale", or None.
py::object definition_of_operator(const py::handle& name);

// For a frame that has just been entered: true if the dispatcher could have made all of its arguments, from so many.
bool has_only_arguments_of_op(PyFrameObject* frame, size_t count);

}  // namespace respool
