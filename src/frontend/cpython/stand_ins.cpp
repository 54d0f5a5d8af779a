#include <string>

#include "frontend/cpython/traps.h"

namespace respool {
namespace {

struct StandIn {
  std::string module;
  std::string type;
  std::string method;
  py::object function;
  py::object patched;  // the class, while it has the function
  py::object original;

  void set() {
    PyObject* found = PyDict_GetItemString(PyImport_GetModuleDict(), module.c_str());
    found = found && PyModule_Check(found) ? PyDict_GetItemString(PyModule_GetDict(found), type.c_str()) : nullptr;
    PyObject* own = found && PyType_Check(found) ? method_of(found) : nullptr;
    if (!own || own == function.ptr() || PyObject_SetAttrString(function.ptr(), "__wrapped__", own) != 0) return;
    original = borrowed(own);
    patched = borrowed(found);
    PyObject_SetAttrString(found, method.c_str(), function.ptr());
  }

  void remove() {
    const py::object owner = std::move(patched);
    if (owner && method_of(owner.ptr()) == function.ptr())
      PyObject_SetAttrString(owner.ptr(), method.c_str(), original.ptr());
  }

  PyObject* method_of(PyObject* owner) const {
    return PyDict_GetItemString(reinterpret_cast<PyTypeObject*>(owner)->tp_dict, method.c_str());
  }
};

std::vector<StandIn>& stand_ins() {
  static auto* const all = new std::vector<StandIn>;
  return *all;
}

}  // namespace

void stand_in_for(std::string module, std::string type, std::string method, py::object function) {
  stand_ins().push_back({std::move(module), std::move(type), std::move(method), std::move(function)});
}

// A thread takes and checks no snapshot while it records, so its guards see the classes' own methods.
void set_stand_ins(bool are_set) {
  const py::error_scope pending;
  for (StandIn& each : stand_ins()) {
    are_set ? each.set() : each.remove();
    PyErr_Clear();
  }
}

}  // namespace respool
