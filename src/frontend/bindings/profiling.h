#pragma once

#include <c10/util/FunctionRef.h>

#include "engine/profile/profile.h"
#include "frontend/cpython/python.h"

namespace respool {

// Puts the call of a module under its name, if this thread is being profiled.
class ProfiledCall {
 public:
  explicit ProfiledCall(PyObject* module) : profile_(Profile::current()) {
    if (profile_) depth_ = profile_->enter_module(module);
  }
  ProfiledCall(const ProfiledCall&) = delete;
  ProfiledCall& operator=(const ProfiledCall&) = delete;
  ~ProfiledCall() {
    if (profile_) profile_->leave(depth_);
  }

 private:
  Profile* profile_;
  size_t depth_ = 0;
};

// Whether `respool run --profile` wants to hear of the call that this thread is about to make.
bool is_call_observed();

// Makes the call between the observer's two hooks, which leaves no frame of theirs above the model's. As `call` does,
// it returns null with an error set if that fails.
PyObject* call_observed(const py::object& module, c10::function_ref<PyObject*()> call);

// Adds the class `Profile`, the shadows of sessions, and signposts.
void add_profiling(py::module_ module);

}  // namespace respool
