#pragma once

#include "frontend/cpython/python.h"

namespace respool {

// What a tracked run does with the call of a C function or of a class.
enum class CallRole : uint8_t {
  Generic,   // Python's own, which treats a tracked number as any object and asks it for what it needs
  Pure,      // a function of numbers, and generic for other arguments
  Sum,       // likewise, but it adds exact floats in its own way
  Convert,   // `int` and `float`: pure, and a read of a tensor's value
  Length,    // `len`, which for a tensor is a size
  TypeTest,  // it looks only at the types of its arguments
  Size,      // torch.Size
  Device,    // it may change the current device
  Layout,    // a tensor's method that tells of its layout
  ToList,
  Torch,
  Own,      // respool's, which leaves the ops to Python
  Foreign,  // anything else: it gets plain numbers, and must get no tensor
};

struct Callee {
  CallRole role;
  std::string_view name;
  PyObject* method = nullptr;  // for a bound method of a tensor or a torch.Size: the descriptor
};

// For a C function, a method descriptor or a class.
Callee callee_of(PyObject* callable);

// The type through which newer versions of torch call a custom_op, or null.
PyTypeObject* operator_function_type();
// Null without NumPy, which torch imports if it is installed.
PyTypeObject* ufunc_type();

}  // namespace respool
