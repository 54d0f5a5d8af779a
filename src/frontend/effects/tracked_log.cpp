#include "frontend/effects/tracked_log.h"

#include "base/names.h"

namespace respool {
namespace {

struct TrackedLog {
  PyObject base;
  PyObject* original;
  PyObject* appended;
  bool was_read;
};

PyTypeObject tracked_log_type;

TrackedLog& as_log(PyObject* object) { return *reinterpret_cast<TrackedLog*>(object); }

template <typename Result, Result kFailure, typename... Operands>
Result refuse_to_read(PyObject* log, Operands...) {
  as_log(log).was_read = true;  // the error may be caught
  PyErr_SetString(PyExc_RuntimeError, "the call reads a list that it appends to");
  return kFailure;
}

PyObject* append_to_log(PyObject* self, PyObject* item) {
  return PyList_Append(as_log(self).appended, item) == 0 ? Py_NewRef(Py_None) : nullptr;
}

PyObject* add_to_log(PyObject* self, PyObject* items) {
  const auto list =
      py::reinterpret_steal<py::object>(PyList_Type.tp_as_sequence->sq_inplace_concat(as_log(self).appended, items));
  return list ? Py_NewRef(self) : nullptr;
}

PyObject* extend_log(PyObject* self, PyObject* items) {
  return py::reinterpret_steal<py::object>(add_to_log(self, items)) ? Py_NewRef(Py_None) : nullptr;
}

// Asking for an attribute that lists lack tells nothing of the items.
PyObject* attribute_of_log(PyObject* self, PyObject* name) {
  const char* text = PyUnicode_AsUTF8(name);
  if (!text) return nullptr;
  if (is_one_of(text, {"append", "extend"})) return PyObject_GenericGetAttr(self, name);
  if (is_one_of(text, {"__class__"}) || !_PyType_Lookup(&PyList_Type, name))
    return PyObject_GetAttr(as_log(self).original, name);
  return refuse_to_read<PyObject*, nullptr>(self);
}

void free_log(PyObject* self) {
  Py_XDECREF(as_log(self).original);
  Py_XDECREF(as_log(self).appended);
  Py_TYPE(self)->tp_free(self);
}

void define_log_type() {
  static PyMethodDef methods[] = {
      {"append", append_to_log, METH_O, nullptr}, {"extend", extend_log, METH_O, nullptr}, {}};
  static PySequenceMethods sequence = {.sq_length = refuse_to_read<Py_ssize_t, -1>,
                                       .sq_concat = refuse_to_read<PyObject*, nullptr, PyObject*>,
                                       .sq_repeat = refuse_to_read<PyObject*, nullptr, Py_ssize_t>,
                                       .sq_item = refuse_to_read<PyObject*, nullptr, Py_ssize_t>,
                                       .sq_inplace_concat = add_to_log};
  static PyMappingMethods mapping = {.mp_subscript = refuse_to_read<PyObject*, nullptr, PyObject*>,
                                     .mp_ass_subscript = refuse_to_read<int, -1, PyObject*, PyObject*>};
  PyTypeObject& type = tracked_log_type;
  Py_SET_REFCNT(&type, 1);
  type.tp_name = "respool.TrackedLog";
  type.tp_basicsize = sizeof(TrackedLog);
  // A `case` for a sequence then asks for its length.
  type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_SEQUENCE;
  type.tp_dealloc = free_log;
  type.tp_as_sequence = &sequence;
  type.tp_as_mapping = &mapping;
  type.tp_iter = refuse_to_read<PyObject*, nullptr>;
  type.tp_richcompare = refuse_to_read<PyObject*, nullptr, PyObject*, int>;
  type.tp_hash = PyObject_HashNotImplemented;
  type.tp_repr = refuse_to_read<PyObject*, nullptr>;
  type.tp_getattro = attribute_of_log;
  type.tp_methods = methods;
  if (PyType_Ready(&type) != 0) throw py::error_already_set();
}

}  // namespace

py::object make_tracked_log(PyObject* list) {
  if (!(tracked_log_type.tp_flags & Py_TPFLAGS_READY)) define_log_type();
  py::object made = owned(PyType_GenericAlloc(&tracked_log_type, 0));
  as_log(made.ptr()).original = Py_NewRef(list);
  as_log(made.ptr()).appended = py::list().release().ptr();
  return made;
}

PyObject* original_of_log(PyObject* object) {
  return Py_TYPE(object) == &tracked_log_type ? as_log(object).original : object;
}

bool was_log_read(PyObject* stand_in) { return as_log(stand_in).was_read; }

PyObject* list_of_log(PyObject* log) { return Py_TYPE(log) == &tracked_log_type ? as_log(log).appended : log; }

}  // namespace respool
