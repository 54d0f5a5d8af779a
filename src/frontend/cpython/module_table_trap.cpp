// The trap on sys.modules. A dict tells nobody of a lookup, so for the time it is given a subclass that does. Python's
// own imports go through that too.
#include "frontend/cpython/traps.h"

namespace respool {
namespace {

bool report_lookup(PyObject* name) {
  return Traps::notify([&](Traps::Listener& listener) { listener.on_module_lookup(name); });
}

bool report_whole_table() {
  return Traps::notify([](Traps::Listener& listener) {
    listener.on_unguardable({"it goes through all of sys.modules", "Import what it needs by name.", {}});
  });
}

PyObject* get_module_entry(PyObject* table, PyObject* name) {
  return report_lookup(name) ? PyDict_Type.tp_as_mapping->mp_subscript(table, name) : nullptr;
}

int set_module_entry(PyObject* table, PyObject* name, PyObject* value) {
  return report_lookup(name) ? PyDict_Type.tp_as_mapping->mp_ass_subscript(table, name, value) : -1;
}

int has_module_entry(PyObject* table, PyObject* name) {
  return report_lookup(name) ? PyDict_Contains(table, name) : -1;
}

Py_ssize_t count_modules(PyObject* table) { return report_whole_table() ? PyDict_Size(table) : -1; }

PyObject* iterate_modules(PyObject* table) { return report_whole_table() ? PyDict_Type.tp_iter(table) : nullptr; }

PyObject* get_module_or_default(PyObject* table, PyObject* arguments) {
  PyObject* name = nullptr;
  PyObject* otherwise = Py_None;
  if (!PyArg_UnpackTuple(arguments, "get", 1, 2, &name, &otherwise) || !report_lookup(name)) return nullptr;
  PyObject* found = PyDict_GetItemWithError(table, name);
  return found || PyErr_Occurred() ? Py_XNewRef(found) : Py_NewRef(otherwise);
}

PyObject* copy_table(PyObject* table, PyObject*) { return PyDict_Copy(table); }

PyObject* get_table_method(PyObject* table, PyObject* name) {
  if (PyUnicode_CompareWithASCIIString(name, "__class__") == 0) return Py_NewRef(&PyDict_Type);
  if (PyUnicode_CompareWithASCIIString(name, "get") != 0 && !report_whole_table()) return nullptr;
  return PyObject_GenericGetAttr(table, name);
}

PyTypeObject* make_table_type() {
  static PyMappingMethods mapping = {count_modules, get_module_entry, set_module_entry};
  static PySequenceMethods sequence = {};
  sequence.sq_contains = has_module_entry;
  static PyMethodDef methods[] = {
      {"get", get_module_or_default, METH_VARARGS, nullptr}, {"__copy__", copy_table, METH_NOARGS, nullptr}, {}};
  static PyTypeObject type = {};
  Py_SET_REFCNT(&type, 1);
  type.tp_name = "dict";
  type.tp_base = &PyDict_Type;
  type.tp_as_mapping = &mapping;
  type.tp_as_sequence = &sequence;
  type.tp_iter = iterate_modules;
  type.tp_getattro = get_table_method;
  type.tp_methods = methods;
  if (PyType_Ready(&type) != 0) throw py::error_already_set();
  return &type;
}

}  // namespace

void set_module_table_trap(bool is_set) {
  static PyTypeObject* const reporting = make_table_type();
  PyObject* table = PyImport_GetModuleDict();
  if (PyDict_CheckExact(table) || Py_IS_TYPE(table, reporting)) Py_SET_TYPE(table, is_set ? reporting : &PyDict_Type);
}

}  // namespace respool
