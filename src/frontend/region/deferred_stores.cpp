#include "frontend/region/deferred_stores.h"

#include <algorithm>

#include "frontend/script/script_writer.h"

namespace respool {

DictArguments::DictArguments(PyObject* args, PyObject* kwargs) {
  const auto look_at = [&](PyObject* argument) {
    PyObject* attributes = is_user_dict(argument) ? dict_of(argument) : nullptr;
    PyObject* dict = attributes ? PyDict_GetItemString(attributes, "data") : argument;
    if (!dict || !PyDict_CheckExact(dict)) return;
    dicts_.push_back(py::reinterpret_borrow<py::dict>(dict));
    before_.emplace_back(owned(PyDict_Copy(dict)));
  };
  for (const py::handle argument : py::handle(args)) look_at(argument.ptr());
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; kwargs && PyDict_Next(kwargs, &position, nullptr, &value);) look_at(value);
}

std::optional<std::vector<py::dict>> DictArguments::stores() const {
  const auto is_tensor = [](PyObject* object) { return is_tensor_type(Py_TYPE(object)); };
  std::vector<py::dict> all(dicts_.size());
  for (size_t i = 0; i < dicts_.size(); ++i) {
    if (dicts_[i].size() < before_[i].size()) return std::nullopt;
    Py_ssize_t position = 0;
    for (const auto& [key, value] : dicts_[i]) {
      PyObject* old_key = nullptr;
      PyObject* old = nullptr;
      const bool is_old = PyDict_Next(before_[i].ptr(), &position, &old_key, &old) != 0;
      if (is_old && old_key != key.ptr()) return std::nullopt;
      if (is_old && old == value.ptr()) continue;
      if (!PyUnicode_CheckExact(key.ptr()) || (is_old && !(is_tensor(old) && is_tensor(value.ptr()))))
        return std::nullopt;
      all[i][key] = value;
    }
  }
  return all;
}

void DictArguments::take_back(const std::vector<py::dict>& stores) const {
  for (size_t i = 0; i < stores.size(); ++i) {
    for (const auto& entry : stores[i]) {
      PyObject* key = entry.first.ptr();
      PyObject* old = PyDict_GetItem(before_[i].ptr(), key);
      // A dict that is given twice has lost the key already.
      if ((old ? PyDict_SetItem(dicts_[i].ptr(), key, old) : PyDict_DelItem(dicts_[i].ptr(), key)) != 0) clear_error();
    }
  }
}

void DictArguments::make(const std::vector<py::dict>& stores) const {
  for (size_t i = 0; i < std::min(stores.size(), dicts_.size()); ++i) {
    if (PyDict_Update(dicts_[i].ptr(), stores[i].ptr()) != 0) throw py::error_already_set();
  }
}

bool StoredKeys::learn(const DictArguments& dicts, const py::set& names) {
  constexpr int kMaxLessons = 4;
  const std::optional<std::vector<py::dict>> stores = dicts.stores();
  if (!stores || covers(*stores) || lessons_ == kMaxLessons) return false;
  for (const py::dict& each : *stores) {
    const auto is_own = [&](const auto& entry) {
      return names.contains(entry.first) || holds_tensor(entry.second.ptr());
    };
    if (!std::all_of(each.begin(), each.end(), is_own)) return false;
  }
  ++lessons_;
  if (!keys_) keys_ = py::set();
  for (const py::dict& each : *stores) keys_.attr("update")(each);
  return true;
}

bool StoredKeys::covers(const std::vector<py::dict>& stores) const {
  return std::ranges::all_of(stores, [&](const py::dict& each) {
    return std::all_of(each.begin(), each.end(),
                       [&](const auto& entry) { return keys_ && has_name(keys_, entry.first.ptr()); });
  });
}

DeferringCall::DeferringCall(const Invocation& call, const StoredKeys& keys)
    : dicts_(call.args, call.kwargs), deferring_(call) {
  deferring_.defers_stores = true;
  deferring_.call_python = [this, &call, &keys](PyObject* args, PyObject* kwargs) -> py::object {
    const DictArguments dicts(args, kwargs);
    py::list returned;
    returned.append(call.call_python(args, kwargs));
    // Any other change stays, and the guards then find that the call changes an argument.
    const std::optional<std::vector<py::dict>> stores = dicts.stores();
    if (!stores || !keys.covers(*stores)) return returned;
    if (args == call.args) taken_back_ = *stores;
    dicts.take_back(*stores);
    for (const py::dict& each : *stores) returned.append(each);
    return returned;
  };
}

DeferringCall::~DeferringCall() {
  const py::error_scope pending;
  try {
    dicts_.make(taken_back_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): only a lack of memory comes here
  }
}

py::object DeferringCall::finish(const py::object& returned) {
  taken_back_.clear();
  std::vector<py::dict> stores;
  for (Py_ssize_t i = 1; i < Py_SIZE(returned.ptr()); ++i)
    stores.emplace_back(borrowed(PyList_GET_ITEM(returned.ptr(), i)));
  dicts_.make(stores);
  return borrowed(PyList_GET_ITEM(returned.ptr(), 0));
}

}  // namespace respool
