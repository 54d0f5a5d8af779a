#include "frontend/guards/ambient_state.h"

#include <c10/util/hash.h>
#include <langinfo.h>

#include <algorithm>
#include <span>

#include "frontend/cpython/object_kind.h"

namespace respool {
namespace {

// A filter is (action, message, category, module, line), and the first that matches decides. So those up to the last
// "error" count. Equal filters share their patterns and their category.
size_t hash_of_error_filters(PyObject* filters) {
  constexpr Py_ssize_t kFields = 5;
  const auto action_at = [&](Py_ssize_t i) -> Py_UCS4 {
    PyObject* filter = PyList_GET_ITEM(filters, i);
    PyObject* action =
        PyTuple_Check(filter) && PyTuple_GET_SIZE(filter) == kFields ? PyTuple_GET_ITEM(filter, 0) : nullptr;
    return action && PyUnicode_Check(action) ? PyUnicode_READ_CHAR(action, 0) : 0;
  };
  Py_ssize_t count = PyList_GET_SIZE(filters);
  while (count > 0 && action_at(count - 1) != 'e') --count;
  size_t hash = 0;
  for (Py_ssize_t i = 0; i < count; ++i) {
    const Py_UCS4 action = action_at(i);
    for (Py_ssize_t field = 1; action != 0 && field < kFields; ++field) {
      hash = c10::hash_combine(hash,
                               action + reinterpret_cast<size_t>(PyTuple_GET_ITEM(PyList_GET_ITEM(filters, i), field)));
    }
  }
  return hash;
}

// From Python 3.14 on, `-X context_aware_warnings` has `catch_warnings` keep them in a ContextVar.
PyObject* warning_filters() {
  static PyObject* const globals = object_named("warnings", "__dict__");
  static PyObject* const variable = Py_XNewRef(PyDict_GetItemString(globals, "_warnings_context"));
  static PyObject* const name = PyUnicode_InternFromString("filters");
  PyObject* context = nullptr;
  if (variable) PyContextVar_Get(variable, nullptr, &context);
  const auto held = py::reinterpret_steal<py::object>(context);
  PyObject* own = held && dict_of(context) ? PyDict_GetItemString(dict_of(context), "_filters") : nullptr;
  return own ? own : PyDict_GetItem(globals, name);
}

// Filters are immutable, so the hash stands while the list holds the same ones. That spares a cache miss for each.
size_t hash_of_warning_filters() {
  static PyObject* hashed = PyTuple_New(0);
  static size_t hash = 0;
  PyObject* filters = warning_filters();
  if (!filters || !PyList_Check(filters)) return 0;
  if (std::ranges::equal(items_of(filters), items_of(hashed))) return hash;
  const CollectorPause pause;
  Py_SETREF(hashed, owned(PyList_AsTuple(filters)).release().ptr());
  return hash = hash_of_error_filters(filters);
}

// torch.library lists what it has registered, as "aten/add.Tensor/CPU".
size_t hash_of_replaced_kernels() {
  static auto* const registered = reinterpret_cast<PySetObject*>(object_named("torch.library", "_impls"));
  static std::pair<Py_ssize_t, Py_ssize_t> hashed_at;
  static size_t hash = 0;
  if (const std::pair now(registered->fill, registered->used); std::exchange(hashed_at, now) == now) return hash;
  hash = 0;
  for (const setentry& entry : std::span(registered->table, registered->mask + 1)) {
    const std::string_view name = text_of(entry.key);
    // Torch adds these as it imports its transforms, under which nothing replays.
    if (name.ends_with("/Meta") || name.find("/FuncTorch") != std::string_view::npos) continue;
    if (name.starts_with("aten/")) hash += entry.hash ^ reinterpret_cast<size_t>(entry.key);
  }
  return hash;
}

}  // namespace

void append_ambient_state(std::vector<int64_t>& key) {
  // The C library keeps every locale that it has loaded, so an address tells them apart.
  key.insert(key.end(),
             {reinterpret_cast<int64_t>(nl_langinfo(RADIXCHAR)), reinterpret_cast<int64_t>(nl_langinfo(CODESET)),
              static_cast<int64_t>(hash_of_warning_filters()), static_cast<int64_t>(hash_of_replaced_kernels())});
}

bool is_debugged() {
  if (PyThreadState_Get()->c_tracefunc) return true;
#if PY_VERSION_HEX >= 0x030c0000
  static PyObject* const monitoring = object_named("sys", "monitoring");
  static PyObject* const get_tool = PyObject_GetAttrString(monitoring, "get_tool");
  static PyObject* const tools[] = {PyObject_GetAttrString(monitoring, "DEBUGGER_ID"),
                                    PyObject_GetAttrString(monitoring, "COVERAGE_ID")};
  for (PyObject* tool : tools) {
    if (!owned(PyObject_CallOneArg(get_tool, tool)).is_none()) return true;
  }
#endif
  return false;
}

}  // namespace respool
