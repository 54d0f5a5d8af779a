#include "frontend/trace/probing_calls.h"

#include <unistd.h>

#include "base/hash.h"
#include "base/names.h"
#include "frontend/cpython/object_kind.h"
#include "frontend/cpython/torch_objects.h"
#include "frontend/trace/builtin_rules.h"

namespace respool {
namespace {

// The lock of which this is the bound method of that name, or null.
PyObject* lock_of_method(PyObject* builtin, std::string_view method) {
  if (!PyCFunction_Check(builtin)) return nullptr;
  const auto [name, owner, lock] = identify(builtin);
  return name == method && is_one_of(owner, {"_thread.lock", "_thread.RLock"}) ? lock : nullptr;
}

}  // namespace

PyObject* getter_for_frame(PyFrameObject* frame) {
  const py::object code = owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  if (text_of(reinterpret_cast<PyCodeObject*>(code.ptr())->co_name) != "find_spec") return nullptr;
  static const py::handle find_spec = object_named("importlib.util", "find_spec");
  static const py::handle getters = py::dict().release();  // by name
  if (!PyFunction_Check(find_spec.ptr()) || PyFunction_GET_CODE(find_spec.ptr()) != code.ptr()) return nullptr;
  const py::object name = owned(PyFrame_GetLocals(frame))["name"];
  if (!PyUnicode_CheckExact(name.ptr()) || text_of(name.ptr()).find('.') != std::string_view::npos ||
      PyDict_GetItem(PyImport_GetModuleDict(), name.ptr())) {
    return nullptr;
  }
  const py::cpp_function is_absent([name] { return find_spec(name).is_none(); });
  return PyDict_SetDefault(getters.ptr(), name.ptr(), is_absent.ptr());
}

py::list import_paths() {
  py::list all;
  for (const char* name : {"path", "meta_path"}) {
    PyObject* list = PySys_GetObject(name);
    for (PyObject* item : list&& PyList_Check(list) ? items_of(list) : std::span<PyObject* const>())
      all.append(py::handle(item));
  }
  return all;
}

bool is_start_of_lock(PyObject* builtin) { return lock_of_method(builtin, "__enter__") != nullptr; }

PyObject* getter_for_end_of_lock(PyObject* builtin) {
  PyObject* lock = lock_of_method(builtin, "__exit__");
  if (!lock) return nullptr;
  static const py::handle getters = py::dict().release();  // by a weak reference to the lock
  const py::weakref reference{py::handle(lock)};
  if (PyObject* known = PyDict_GetItem(getters.ptr(), reference.ptr())) return known;
  for (const py::handle other : owned(PyDict_Keys(getters.ptr()))) {
    if (other().is_none()) PyDict_DelItem(getters.ptr(), other.ptr());
  }
  const py::cpp_function is_free([reference] {
    const py::object held = reference();
    const bool is_taken = !held.is_none() && held.attr("acquire")(false).cast<bool>();
    if (is_taken) held.attr("release")();
    return is_taken;
  });
  return PyDict_SetDefault(getters.ptr(), reference.ptr(), is_free.ptr());
}

PyObject* environment_getter() {
  static PyObject* const getter = py::cpp_function([] {
                                    size_t hash = 0;
                                    for (char** entry = environ; entry && *entry; ++entry)
                                      mix(hash, std::string_view(*entry));
                                    return hash >> 1;
                                  })
                                      .release()
                                      .ptr();
  return getter;
}

}  // namespace respool
