#pragma once

#include <c10/util/FunctionRef.h>

#include "engine/aten/fallback_reason.h"
#include "frontend/cpython/python.h"

namespace respool {

// While it lives, reports what this thread does in C code that Python's hooks do not show: the arguments of a few
// functions, calls that come from C, as Triton's do, and the uses of some types' slots. No trap changes a result.
class Traps {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    // False while what the thread runs is not the model's code.
    virtual bool is_listening() const = 0;
    // The call of a C function.
    virtual void on_builtin(PyObject* builtin) = 0;
    // A tensor method that reaches memory behind the dispatcher's back, such as `tolist` or `data_ptr`.
    virtual void on_raw_access(std::string_view method, PyObject* tensor) = 0;
    // getattr and its kin, whose name may have been computed.
    virtual void on_attribute(PyObject* name) = 0;
    // `__dict__` or `vars`, through which any attribute can be reached.
    virtual void on_dict_read(PyObject* owner) = 0;
    // A key that is looked up in sys.modules.
    virtual void on_module_lookup(PyObject* name) = 0;
    // The object's address has become a number. `by_hash` if that was inside a call of the builtin `hash`.
    virtual void on_identity(PyObject* object, bool by_hash) = 0;
    // What the code has read is what this function tells.
    virtual void on_getter(PyObject* getter) = 0;
    virtual void on_cache_miss(PyObject* cached_function) = 0;
    virtual void on_unguardable(FallbackReason fallback_reason) = 0;
    // An assignment to a property that is written in C.
    virtual void on_property_assignment(PyObject* owner) = 0;
    // The garbage collector starts or ends a run.
    virtual void on_collection(bool starts) = 0;
  };

  // From now on every thread calls those tensor methods through this.
  using Wrapper = PyObject* (*)(std::string_view method, PyObject* tensor, c10::function_ref<PyObject*()> original);
  static void wrap_for_good(Wrapper wrapper);

  explicit Traps(Listener& listener);
  Traps(const Traps&) = delete;
  Traps& operator=(const Traps&) = delete;
  ~Traps();

  // For a trap: runs `report` if this thread has a listener. False, with Python's error set, on an interrupt.
  static bool notify(c10::function_ref<void(Listener&)> report) noexcept;
};

// Each of these puts one group of traps in place for all threads, or takes it away.
void set_builtin_traps(bool are_set);
void set_slot_traps(bool are_set);
void set_module_table_trap(bool is_set);

// While traps are set, the function takes the place of a class's method, and has that as its `__wrapped__`. Nothing is
// imported for it.
void stand_in_for(std::string module, std::string type, std::string method, py::object function);
void set_stand_ins(bool are_set);

}  // namespace respool
