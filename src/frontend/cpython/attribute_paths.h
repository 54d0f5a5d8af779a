#pragma once

#include <vector>

#include "frontend/cpython/python.h"

// The names of the attributes that C code looks up for Python, by a path such as "config.scale".
namespace respool {

// The attributes that the fields of a format string name.
std::vector<py::str> attributes_in_format(std::string_view format);

// The attributes that an attrgetter or a methodcaller reads. None for any other object.
std::vector<py::str> attributes_read_by(PyObject* object);

}  // namespace respool
