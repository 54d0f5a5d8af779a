#pragma once

#include <c10/util/FunctionRef.h>

#include "bindings/python.h"

namespace respool {

// While it lives, reports this thread's calls of a few C functions together with their arguments, which Python's
// hooks do not give. It also catches calls that come from C, as Triton's do.
class Traps {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    // A tensor method that reaches memory behind the dispatcher's back, such as `tolist` or `data_ptr`.
    virtual void on_raw_access(std::string_view method, PyObject* tensor) = 0;
    // getattr and its kin, whose name may have been computed.
    virtual void on_attribute(PyObject* name) = 0;
  };

  // From now on every thread calls those tensor methods through this.
  using Wrapper = PyObject* (*)(std::string_view method, PyObject* tensor, c10::function_ref<PyObject*()> original);
  static void wrap_for_good(Wrapper wrapper);

  explicit Traps(Listener& listener);
  Traps(const Traps&) = delete;
  Traps& operator=(const Traps&) = delete;
  ~Traps();
};

}  // namespace respool
