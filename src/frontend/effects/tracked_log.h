#pragma once

#include "frontend/cpython/python.h"

// A log is a list that calls only append to, so that neither its length nor its items need be part of a signature. In a
// tracked run a stand-in takes its place and raises on any other use. That shows that the code does not read it.
namespace respool {

py::object make_tracked_log(PyObject* list);

// The list for which an object stands in, or else the object.
PyObject* original_of_log(PyObject* object);
bool was_log_read(PyObject* stand_in);
// The list that appending to a log or to its stand-in fills.
PyObject* list_of_log(PyObject* log);

}  // namespace respool
