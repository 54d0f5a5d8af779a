#pragma once

#include "frontend/script/store_log.h"
#include "frontend/trace/tracer.h"

namespace respool {

// Tells a StoreLog which changes are a tracked run's, since Python does not say who has stored. The run can store only
// what the current line assigns or deletes, or in a call of a container's C code. A line's calls into torch, in which
// other threads get the GIL, are left out, and so are finalizers and signal handlers.
class StoreWindows {
 public:
  StoreWindows(StoreLog& log, Tracer& tracer);
  StoreWindows(const StoreWindows&) = delete;
  StoreWindows& operator=(const StoreWindows&) = delete;
  ~StoreWindows();

  // Around C code that this thread runs. It does nothing outside of a tracked run.
  class Scope {
   public:
    explicit Scope(c10::function_ref<StoreLog::Window()> stores = [] { return nullptr; });
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    StoreWindows* windows_;
    StoreLog::Window outer_;
  };

 private:
  void on_event(PyFrameObject* frame, int event);
  void open(c10::function_ref<StoreLog::Window()> window_among_threads);

  StoreLog& log_;
  Tracer& tracer_;
  std::vector<StoreLog::Window> callers_;  // the window from which each frame was entered
  StoreWindows* outer_;
};

StoreLog::Window any_store();
StoreLog::Window buffer_stores();
// What the call of a C function that is not torch's may store.
StoreLog::Window stores_of_call(PyObject* callable, std::string_view name, PyObject* arguments, PyObject* keywords);
// Likewise for a slot that is called by its name, as `object.__setattr__`.
StoreLog::Window stores_of_slot(PyObject* wrapper);

bool is_only_thread();

}  // namespace respool
