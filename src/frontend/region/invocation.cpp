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
  mode_words_ = std::ssize(arguments_.signature.words);

  const std::vector<PyObject*> function_modes = respool::function_modes();
  arguments_.signature.words.insert(arguments_.signature.words.end(),
                                    {PyTuple_GET_SIZE(call.args), std::ssize(function_modes)});
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(call.args); ++i) arguments_.add(PyTuple_GET_ITEM(call.args, i));
  arguments_.add_items(call.kwargs);
  for (PyObject* mode : function_modes) arguments_.add(mode);
  own_objects_ = arguments_.objects.size();
  for (const py::object& value : kept_) arguments_.add(value.ptr());
  arguments_.finish();
  kept_.reserve(kept_.size() + arguments_.objects.size());
  for (PyObject* object : arguments_.objects) kept_.push_back(borrowed(object));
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
