#pragma once

#include <functional>
#include <span>

#include "base/stopwatch.h"
#include "frontend/effects/carried_state.h"
#include "frontend/region/session.h"

namespace respool {

// One call of an accelerated module or function.
struct Invocation {
  PyObject* target;  // the module or the function
  PyObject* args;
  PyObject* kwargs;  // may be null
  std::function<py::object(PyObject* args, PyObject* kwargs)> call_python;
  PyObject* method = nullptr;              // of the module, if the call is of that and not of the module itself
  std::function<void()> before_eager_ops;  // may be empty; for a run that takes memory as the Python does
  Stopwatch clock;

  py::object run_python() const {
    if (before_eager_ops) before_eager_ops();
    return call_python(args, kwargs);
  }
};

// The arguments of a call, what it carries, the ambient modes and the user's keys, as they are now.
class CallKey {
 public:
  CallKey(const Invocation& call, const Session& session, CarriedState& carried, bool ignores_generators);
  // Of the arguments and the modes alone.
  explicit CallKey(const Invocation& call);
  CallKey(const CallKey&) = delete;
  CallKey& operator=(const CallKey&) = delete;

  const FlatArguments& arguments() const { return arguments_; }
  const Signature& signature() const { return arguments_.signature; }
  std::span<const Input> inputs() const { return arguments_.inputs; }
  std::vector<Root> roots() const;
  bool ignores_generators() const { return ignores_generators_; }
  const CarriedSlots& carried() const { return carried_; }
  CallObjects objects() const { return {call_.args, call_.kwargs, carried_values_.ptr()}; }
  // Each argument, and then each value that is carried.
  std::vector<PyObject*> given() const;

  // The same call for a script, to which sizes and numbers are values. It is worked out when first asked for.
  const FlatArguments& structure() const;
  FlatArguments flatten(const CallObjects& objects, FlatArguments::Options options) const;
  // False if its structure's objects have changed since, as when another thread has edited one.
  bool is_current() const;

  // The structure's signature in pieces: the modes, each argument, each carried value, and the user's keys.
  struct Part {
    std::string name;
    Signature signature;
    bool has_generator = false;  // the call's first
  };
  std::vector<Part> parts() const;

  // How the call that has just run changed what this key holds, or nothing.
  std::optional<FallbackReason> change(const Session& session) const;

  // Call it before Python that may edit the structure runs. The rest is for afterwards.
  void remember() const;
  const ObjectContents& before() const { return *before_; }
  // For each tensor and then each number of the structure, the argument that it is or lies in.
  const std::vector<std::string>& labels() const { return labels_; }
  // Nothing if the call has also changed what no edit can.
  std::optional<std::vector<Edit>> edits(const Session& session) const;
  // What a user knows an edited object as.
  std::string name_of(size_t object) const;

 private:
  using Label = c10::function_ref<std::string()>;
  void add_call(FlatArguments& to, const CallObjects& objects, c10::function_ref<void(Label)> after_each) const;
  void read_carried() const;
  bool has_same_modes(const Session& session) const;

  const Invocation& call_;
  std::vector<py::object> keys_;  // their values
  CarriedSlots carried_;
  py::object carried_values_;  // null if there are none
  std::vector<const void*> logs_;
  std::vector<int64_t> modes_;
  bool ignores_generators_ = false;
  FlatArguments arguments_;
  mutable std::vector<py::object> kept_;  // the call may drop what its arguments hold
  mutable std::optional<FlatArguments> structure_;
  mutable std::optional<ObjectContents> before_;
  mutable std::vector<std::string> labels_;
  mutable std::vector<std::pair<size_t, std::string>> names_;  // each with the end of its objects
};

}  // namespace respool
