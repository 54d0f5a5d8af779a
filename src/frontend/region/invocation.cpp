#include "frontend/region/invocation.h"

#include <algorithm>

#include "engine/aten/modes.h"
#include "frontend/device/default_device.h"
#include "frontend/guards/ambient_state.h"

namespace respool {

CallKey::CallKey(const Invocation& call, const Session& session) : call_(call) {
  constexpr size_t kUsualWords = 128;
  // The user's code runs first, so that it cannot change what has been read.
  for (const py::handle key : session.keys) kept_.push_back(key());
  arguments_.signature.words.reserve(kUsualWords);
  append_modes(arguments_.signature.words);
  append_ambient_state(arguments_.signature.words);
  arguments_.signature.words.push_back(reinterpret_cast<int64_t>(default_device()));
  arguments_.signature.words.push_back(call.defers_stores);
  mode_words_ = std::ssize(arguments_.signature.words);

  add_call(arguments_, [](PyObject*, size_t) {});
  own_objects_ = arguments_.objects.size();
  key_count_ = kept_.size();
  for (const py::object& value : kept_) arguments_.add(value.ptr());
  arguments_.finish();
  kept_.reserve(kept_.size() + arguments_.objects.size());
  for (PyObject* object : arguments_.objects) kept_.push_back(borrowed(object));
}

void CallKey::add_call(FlatArguments& to, c10::function_ref<void(PyObject*, size_t)> after_each) const {
  const std::vector<PyObject*> function_modes = respool::function_modes();
  to.signature.words.insert(
      to.signature.words.end(),
      {PyTuple_GET_SIZE(call_.args), call_.kwargs ? PyDict_GET_SIZE(call_.kwargs) : 0, std::ssize(function_modes)});
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(call_.args); ++i) {
    to.add_varying(PyTuple_GET_ITEM(call_.args, i));
    after_each(nullptr, i);
  }
  PyObject* keyword = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; call_.kwargs && PyDict_Next(call_.kwargs, &position, &keyword, &value);) {
    to.add(keyword);
    to.add_varying(value);
    after_each(keyword, 0);
  }
  for (PyObject* mode : function_modes) to.add(mode);
}

const FlatArguments& CallKey::structure() const {
  if (structure_) return *structure_;
  FlatArguments& made = structure_.emplace(FlatArguments::Detail::Structure);
  made.signature.words.reserve(signature().words.size());
  made.signature.words.assign(signature().words.begin(), signature().words.begin() + mode_words_);
  add_call(made, [](PyObject*, size_t) {});
  for (const py::object& value : std::span(kept_).first(key_count_)) made.add(value.ptr());
  made.finish();
  // Python may have run since the key was made.
  for (const std::vector<PyObject*>* objects : {&made.objects, &made.numbers}) {
    for (PyObject* object : *objects) kept_.push_back(borrowed(object));
  }
  return made;
}

std::vector<std::string> CallKey::labels() const {
  FlatArguments seen(FlatArguments::Detail::Structure);
  std::vector<std::string> of_tensors;
  std::vector<std::string> of_numbers;
  add_call(seen, [&](PyObject* keyword, size_t position) {
    const std::string label = keyword ? std::string(text_of(keyword)) : "argument " + std::to_string(position + 1);
    of_tensors.resize(seen.tensors.size(), label);
    of_numbers.resize(seen.numbers.size(), label);
  });
  of_tensors.resize(structure().tensors.size(), "a key");
  of_tensors.insert(of_tensors.end(), of_numbers.begin(), of_numbers.end());
  return of_tensors;
}

std::vector<Root> CallKey::roots() const {
  std::vector<Root> roots = {{call_.target, is_module_type(Py_TYPE(call_.target)) ? "self" : "the function"}};
  roots.insert(roots.end(), arguments_.roots.begin(), arguments_.roots.end());
  return roots;
}

std::optional<FallbackReason> CallKey::change(const Session& session) const {
  const CallKey now(call_, session);
  if (!std::equal(signature().words.begin(), signature().words.begin() + mode_words_, now.signature().words.begin()))
    return FallbackReason{"it leaves one of torch's modes changed", "Set the mode outside the model.", {}};
  const auto same_input = [](const Input& a, const Input& b) {
    return a.storage.is_alias_of(b.storage) && a.base == b.base;
  };
  const std::vector<PyObject*>& objects = arguments_.objects;
  if (now.signature() == signature() &&
      std::equal(objects.begin(), objects.begin() + static_cast<std::ptrdiff_t>(own_objects_),
                 now.arguments_.objects.begin()) &&
      std::equal(inputs().begin(), inputs().end(), now.inputs().begin(), now.inputs().end(), same_input)) {
    return std::nullopt;
  }
  return FallbackReason{"it changes an object that it is given, as a growing cache does",
                        "For generate(), pass cache_implementation=\"static\" and disable_compile=True.",
                        {}};
}

}  // namespace respool
