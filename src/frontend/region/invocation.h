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
  std::function<py::object()> run_python;
  Stopwatch clock;
};

// The arguments of a call, the ambient modes and the user's keys, as they are now.
class CallKey {
 public:
  CallKey(const Invocation& call, const Session& session);

  const FlatArguments& arguments() const { return arguments_; }
  const Signature& signature() const { return arguments_.signature; }
  std::span<const Input> inputs() const { return arguments_.inputs; }
  std::vector<Root> roots() const;

  // How the call that has just run changed what this key holds, or nothing.
  std::optional<FallbackReason> change(const Session& session) const;

 private:
  const Invocation& call_;
  FlatArguments arguments_;
  std::ptrdiff_t mode_words_ = 0;  // the signature starts with this many words of modes
  size_t own_objects_ = 0;         // those before the values of the keys, which are new each time
  std::vector<py::object> kept_;   // the call may drop what its arguments hold
};

}  // namespace respool
