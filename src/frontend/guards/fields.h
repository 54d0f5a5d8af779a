#pragma once

#include <vector>

#include "frontend/cpython/object_kind.h"

namespace respool {

// A reference in an object's C part that Python shows as an attribute, such as a function's `__name__`.
struct Field {
  const char* name;
  PyObject* const* slot;
};

// Those of the object's fields whose names are in the set, but for any that can only ever hold the same value.
// Of the other kinds, `StatePart::Contents` reads all that there is.
std::vector<Field> named_fields(PyObject* object, ObjectKind kind, const py::handle& names);

}  // namespace respool
