#include "frontend/cpython/call_trap.h"

#include <stdexcept>
#include <unordered_set>

namespace respool {
namespace {

std::unordered_set<PyObject*>& trapped_callables() {
  static auto* const callables = new std::unordered_set<PyObject*>;
  return *callables;
}

// A tracked run replaces the slot, and calls a function's trap from there.
const ternaryfunc call_c_function = PyCFunction_Type.tp_call;

ternaryfunc tuple_call_of(PyObject* callable) {
  return PyCFunction_CheckExact(callable) ? call_c_function : Py_TYPE(callable)->tp_call;
}

vectorcallfunc* vectorcall_slot(PyObject* callable) {
  const PyTypeObject* type = Py_TYPE(callable);
  if (type->tp_vectorcall_offset <= 0) {
    throw std::runtime_error("cannot intercept the calls of " + std::string(py::repr(callable)));
  }
  return reinterpret_cast<vectorcallfunc*>(reinterpret_cast<char*>(callable) + type->tp_vectorcall_offset);
}

// The interpreter calls a function of one argument, or of a plain array of them, without its slot, unless the function
// has any further flag. This one means nothing once the function exists.
void toggle_shortcut(PyObject* callable) {
  if (!PyCFunction_Check(callable)) return;
  int& flags = reinterpret_cast<PyCFunctionObject*>(callable)->m_ml->ml_flags;
  const int convention = flags & ~METH_COEXIST;
  if (convention == METH_O || convention == METH_FASTCALL) flags ^= METH_COEXIST;
}

}  // namespace

CallTrap::CallTrap(const py::object& callable, vectorcallfunc handler)
    : callable_(Py_NewRef(callable.ptr())), handler_(handler), slot_(vectorcall_slot(callable_)), original_(*slot_) {
  trapped_callables().insert(callable_);
}

bool CallTrap::exists_for(PyObject* callable) { return trapped_callables().contains(callable); }

void CallTrap::discard() {
  trapped_callables().erase(callable_);
  Py_CLEAR(callable_);
}

void CallTrap::hold() {
  if (holds_++ > 0) return;
  *slot_ = handler_;
  toggle_shortcut(callable_);
}

void CallTrap::release() {
  if (--holds_ > 0) return;
  *slot_ = original_;
  toggle_shortcut(callable_);
}

PyObject* CallTrap::call(PyObject* const* arguments, size_t count_and_flag, PyObject* keywords, PyObject* name,
                         PyObject* value) const noexcept {
  if (original_ && !name) return original_(callable_, arguments, count_and_flag, keywords);
  const Py_ssize_t count = PyVectorcall_NARGS(count_and_flag);
  const auto tuple = py::reinterpret_steal<py::object>(PyTuple_New(count));
  if (!tuple) return nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, Py_NewRef(arguments[i]));
  if (!keywords && !name) return tuple_call_of(callable_)(callable_, tuple.ptr(), nullptr);

  const auto dict = py::reinterpret_steal<py::object>(PyDict_New());
  if (!dict) return nullptr;
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    if (PyDict_SetItem(dict.ptr(), PyTuple_GET_ITEM(keywords, i), arguments[count + i]) != 0) return nullptr;
  }
  if (name && PyDict_SetItem(dict.ptr(), name, value) != 0) return nullptr;
  return tuple_call_of(callable_)(callable_, tuple.ptr(), dict.ptr());
}

}  // namespace respool
