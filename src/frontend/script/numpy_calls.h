#pragma once

#include "frontend/cpython/python.h"

// A tracked number's methods for NumPy's protocols, without which NumPy would make an array of objects. A call from
// numbers to a float or a truth is followed, and any other pins its numbers.
namespace respool {

// The arguments are a ufunc, the name of its method, and its inputs.
PyObject* array_ufunc(PyObject* tracked, PyObject* arguments, PyObject* keywords);
// The arguments are a function, some types, and the function's arguments and keywords.
PyObject* array_function(PyObject* tracked, PyObject* arguments);

}  // namespace respool
