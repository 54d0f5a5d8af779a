#include "frontend/guards/dict_watcher.h"

#include <array>

namespace respool::dict_log {
namespace {

std::array<Change, 1 << 13> ring;
uint64_t written = 0;
uint64_t handed_out = 0;  // the last position that a reader was given

}  // namespace

#if PY_VERSION_HEX >= 0x030c0000

namespace {

// From 3.13 on, the values of an instance's dict lie in the instance, and a store to them need not tell the watchers.
// This gives such a split dict a table of its own, with the same entries in the same order, and runs no Python.
void combine(PyObject* dict) {
  if (PY_VERSION_HEX < 0x030d0000 || !reinterpret_cast<PyDictObject*>(dict)->ma_values) return;
  if (PyDict_GET_SIZE(dict) == 0) {
    if (PyDict_SetItem(dict, Py_None, Py_None) != 0) throw py::error_already_set();  // only texts are shared keys
    return PyDict_Clear(dict);
  }
  // The new table has room for more entries than a split dict can have, so putting the last one back cannot fail.
  static const PyCFunction pop_item =
      reinterpret_cast<PyMethodDescrObject*>(_PyType_Lookup(&PyDict_Type, py::str("popitem").ptr()))->d_method->ml_meth;
  const py::object last = owned(pop_item(dict, nullptr));
  PyDict_SetItem(dict, PyTuple_GET_ITEM(last.ptr(), 0), PyTuple_GET_ITEM(last.ptr(), 1));
}

}  // namespace

bool watch(PyObject* dict) {
  static const int watcher = [] {
    const int id = PyDict_AddWatcher([](PyDict_WatchEvent event, PyObject* changed, PyObject*, PyObject*) {
      const Change change{changed, event == PyDict_EVENT_DEALLOCATED, PyThreadState_Get()};
      const bool repeats = written > handed_out && ring[(written - 1) % ring.size()] == change;
      if (!repeats) ring[written++ % ring.size()] = change;
      return 0;
    });
    if (id < 0) clear_error();  // other libraries have taken all the watchers
    return id;
  }();
  if (watcher < 0) return false;
  combine(dict);
  return PyDict_Watch(watcher, dict) == 0;
}

const uint64_t* version_of(PyObject*) { return nullptr; }

#else

bool watch(PyObject*) { return false; }

const uint64_t* version_of(PyObject* dict) { return &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag; }

#endif

uint64_t end() { return handed_out = written; }

bool read(uint64_t position, const std::function<void(const Change&)>& visit) {
  if (written - position > ring.size()) return false;
  for (; position < written; ++position) visit(ring[position % ring.size()]);
  return true;
}

}  // namespace respool::dict_log
