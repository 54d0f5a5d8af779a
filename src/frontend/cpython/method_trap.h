#pragma once

#include "frontend/cpython/python.h"

namespace respool {

// Diverts the calls of one C method of a class, on every thread.
//
// It replaces the C function behind the method, not the attribute: the guards would take that for a change.
class MethodTrap {
 public:
  // The handler that fits the method's calling convention is used. Nothing happens if the class has no such C method.
  void install(const py::handle& type, const char* name, PyCFunction plain, PyCFunctionWithKeywords with_keywords) {
    const py::object found = py::getattr(type, name, py::none());
    if (Py_TYPE(found.ptr()) != &PyMethodDescr_Type) return;
    definition_ = reinterpret_cast<PyMethodDescrObject*>(found.ptr())->d_method;
    const PyCFunction handler = definition_->ml_flags & METH_KEYWORDS ? cast<PyCFunction>(with_keywords) : plain;
    original_ = std::exchange(definition_->ml_meth, handler);
  }

  void remove() const {
    if (definition_) definition_->ml_meth = original_;
  }

  // Calls what the trap diverts, with what a handler was given.
  template <typename... Arguments>
  PyObject* call(Arguments... arguments) const {
    return cast<PyObject* (*)(Arguments...)>(original_)(arguments...);
  }

 private:
  template <typename To, typename From>
  static To cast(From function) {
    return reinterpret_cast<To>(reinterpret_cast<void*>(function));
  }

  PyMethodDef* definition_ = nullptr;
  PyCFunction original_ = nullptr;
};

}  // namespace respool
