#pragma once

#include <pybind11/pybind11.h>

#include <span>
#include <string>
#include <string_view>

namespace respool {

namespace py = pybind11;

inline py::object borrowed(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

// Takes over the result of a C API call, and throws its error if it failed.
inline py::object owned(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

// Of a list or a tuple.
inline std::span<PyObject* const> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(Py_SIZE(sequence))};
}

// KeyboardInterrupt, SystemExit and their like. Any code that runs Python or checks signals can raise one.
inline bool is_interrupt(const py::error_already_set& error) { return !error.matches(PyExc_Exception); }

// Drops the error that is set, but throws an interrupt.
inline void clear_error() {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
  PyErr_Clear();
}

// Keeps the garbage collector, and so the finalizers that it would run, out of a scope that runs no Python.
class CollectorPause {
 public:
  CollectorPause() = default;
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;

// From Python 3.12 on, a collection starts only between two instructions.
#if PY_VERSION_HEX < 0x030c0000
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  bool was_enabled_ = PyGC_Disable() != 0;
#else
  ~CollectorPause() {}  // NOLINT(modernize-use-equals-default): a variable of this type is not unused
#endif
};

inline PyObject* as_object(PyTypeObject* type) { return reinterpret_cast<PyObject*>(type); }

// The reference is kept for good.
inline PyObject* object_named(const char* module, const char* name) {
  return py::object(py::module_::import(module).attr(name)).release().ptr();
}

inline PyTypeObject* type_named(const char* module, const char* name) {
  return reinterpret_cast<PyTypeObject*>(object_named(module, name));
}

// Empty unless the object is a string.
inline std::string_view text_of(PyObject* object) {
  Py_ssize_t size = 0;
  const char* text = object && PyUnicode_Check(object) ? PyUnicode_AsUTF8AndSize(object, &size) : "";
  if (text) return {text, static_cast<size_t>(size)};
  clear_error();
  return {};
}

inline bool has_name(const py::handle& names, PyObject* key) {
  return PyUnicode_CheckExact(key) && PySet_Contains(names.ptr(), key) == 1;
}

// The referent of a weak reference, or None. The caller must know that it has another owner.
inline PyObject* referent_of(PyObject* reference) { return reinterpret_cast<PyWeakReference*>(reference)->wr_object; }

}  // namespace respool
