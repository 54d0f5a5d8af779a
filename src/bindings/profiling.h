#pragma once

#include "bindings/python.h"
#include "engine/profile.h"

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

// Adds the class `Profile`, the twins of sessions, and signposts.
void add_profiling(py::module_ module);

}  // namespace respool
