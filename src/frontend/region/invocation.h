#pragma once

#include <functional>
#include <span>

#include "base/stopwatch.h"
#include "frontend/guards/arguments.h"
#include "frontend/region/session.h"

namespace respool {

// One call of an accelerated module or function.
struct Invocation {
  PyObject* target;  // the module or the function
  PyObject* args;
  PyObject* kwargs;  // may be null
  std::function<py::object(PyObject* args, PyObject* kwargs)> call_python;
  std::function<void()> before_eager_ops;  // may be empty; for a run that takes memory as the Python does
  Stopwatch clock;
  bool defers_stores = false;  // see deferred_stores.h

  py::object run_python() const {
    if (before_eager_ops) before_eager_ops();
    return call_python(args, kwargs);
  }
};

// The arguments of a call, the ambient modes and the user's keys, as they are now.
class CallKey {
 public:
  CallKey(const Invocation& call, const Session& session);

  const FlatArguments& arguments() const { return arguments_; }
  const Signature& signature() const { return arguments_.signature; }
  std::span<const Input> inputs() const { return arguments_.inputs; }
  std::vector<Root> roots() const;

  // The same call for a script, to which sizes and numbers are values. It is worked out when first asked for.
  const FlatArguments& structure() const;
  // For each tensor and then each number of the structure, the argument that it is or lies in.
  std::vector<std::string> labels() const;

  // How the call that has just run changed what this key holds, or nothing.
  std::optional<FallbackReason> change(const Session& session) const;

 private:
  void add_call(FlatArguments& to, c10::function_ref<void(PyObject* keyword, size_t position)> after_each) const;

  const Invocation& call_;
  FlatArguments arguments_;
  std::ptrdiff_t mode_words_ = 0;         // the signature starts with this many words of modes
  size_t own_objects_ = 0;                // those before the values of the keys, which are new each time
  mutable std::vector<py::object> kept_;  // the call may drop what its arguments hold
  size_t key_count_ = 0;                  // the first of those are the values of the keys
  mutable std::optional<FlatArguments> structure_;
};

}  // namespace respool
