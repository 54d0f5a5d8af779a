#include "frontend/region/deferred_stores.h"

namespace respool {
namespace {

std::vector<py::dict> dicts_among(PyObject* args, PyObject* kwargs) {
  static PyTypeObject* const user_dict = type_named("collections", "UserDict");
  std::vector<py::dict> dicts;
  const auto look_at = [&](PyObject* argument) {
    PyObject* attributes = PyObject_TypeCheck(argument, user_dict) ? dict_of(argument) : nullptr;
    PyObject* dict = attributes ? PyDict_GetItemString(attributes, "data") : argument;
    if (dict && PyDict_CheckExact(dict)) dicts.push_back(py::reinterpret_borrow<py::dict>(dict));
  };
  for (const py::handle argument : py::handle(args)) look_at(argument.ptr());
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; kwargs && PyDict_Next(kwargs, &position, nullptr, &value);) look_at(value);
  return dicts;
}

// Any other change stays, and the guards then find that the call changes an argument.
py::dict take_back_stores(const py::dict& dict, const py::dict& before) {
  py::dict stores;
  for (const auto& [key, value] : dict) {
    PyObject* old = PyUnicode_CheckExact(key.ptr()) ? PyDict_GetItem(before.ptr(), key.ptr()) : value.ptr();
    const bool replaces_tensor =
        old && old != value.ptr() && is_tensor_type(Py_TYPE(old)) && is_tensor_type(Py_TYPE(value.ptr()));
    if (!old || replaces_tensor) stores[key] = value;
  }
  for (const auto& entry : stores) {
    PyObject* key = entry.first.ptr();
    PyObject* old = PyDict_GetItem(before.ptr(), key);
    if ((old ? PyDict_SetItem(dict.ptr(), key, old) : PyDict_DelItem(dict.ptr(), key)) != 0)
      throw py::error_already_set();
  }
  return stores;
}

}  // namespace

std::vector<py::dict> dict_arguments(const Invocation& call) { return dicts_among(call.args, call.kwargs); }

Invocation with_deferred_stores(const Invocation& call) {
  Invocation deferring = call;
  deferring.defers_stores = true;
  deferring.call_python = [&call](PyObject* args, PyObject* kwargs) -> py::object {
    const std::vector<py::dict> dicts = dicts_among(args, kwargs);
    std::vector<py::dict> before;
    before.reserve(dicts.size());
    for (const py::dict& dict : dicts) before.emplace_back(owned(PyDict_Copy(dict.ptr())));
    py::list returned;
    returned.append(call.call_python(args, kwargs));
    for (size_t i = 0; i < dicts.size(); ++i) returned.append(take_back_stores(dicts[i], before[i]));
    return returned;
  };
  return deferring;
}

py::object make_deferred_stores(const std::vector<py::dict>& dicts, const py::object& returned) {
  for (size_t i = 0; i < dicts.size(); ++i) {
    if (PyDict_Update(dicts[i].ptr(), PyList_GET_ITEM(returned.ptr(), i + 1)) != 0) throw py::error_already_set();
  }
  return borrowed(PyList_GET_ITEM(returned.ptr(), 0));
}

}  // namespace respool
