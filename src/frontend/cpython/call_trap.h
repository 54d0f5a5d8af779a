#pragma once

#include "frontend/cpython/python.h"

namespace respool {

// Diverts the calls of one C function or class, through every reference to it and on every thread.
//
// It replaces the object's vectorcall slot. A function's hash is that of its `ml_meth`, so replacing that would lose
// the function in every set and dict that holds it, such as torch's list of factories and torch.compile's tables.
class CallTrap {
 public:
  CallTrap(const py::object& callable, vectorcallfunc handler);

  // The trap is in place from the first `hold` until each has had its `release`.
  void hold();
  void release();

  bool is_held() const { return holds_ > 0; }

  // A callable can have only one trap, which keeps it alive until that is discarded.
  static bool exists_for(PyObject* callable);
  void discard();

  PyObject* callable() const { return callable_; }
  // Calls what the trap diverts, with one more keyword if `name` is given. That replaces one of the same name.
  PyObject* call(PyObject* const* arguments, size_t count_and_flag, PyObject* keywords, PyObject* name = nullptr,
                 PyObject* value = nullptr) const noexcept;

 private:
  PyObject* callable_;
  vectorcallfunc handler_;
  vectorcallfunc* slot_;
  vectorcallfunc original_;  // null if the callable takes a tuple and a dict
  int holds_ = 0;
};

}  // namespace respool
