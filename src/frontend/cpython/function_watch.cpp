#include "frontend/cpython/function_watch.h"

#include <unordered_map>

#include "frontend/cpython/call_trap.h"
#include "frontend/cpython/traps.h"

namespace respool {
namespace {

// The GIL guards this.
std::unordered_map<PyObject*, CallTrap>& watched_functions() {
  static auto* const traps = new std::unordered_map<PyObject*, CallTrap>;
  return *traps;
}

PyObject* watched_call(PyObject* function, PyObject* const* arguments, size_t count_and_flag, PyObject* keywords) {
  const CallTrap trap = watched_functions().at(function);  // another thread's watch may end during the call
  const bool goes_on = Traps::notify([&](Traps::Listener& listener) { listener.on_builtin(function); });
  return goes_on ? trap.call(arguments, count_and_flag, keywords) : nullptr;
}

}  // namespace

FunctionWatch::FunctionWatch(std::vector<py::object> functions) : functions_(std::move(functions)) {
  // A function that is trapped for another purpose is torch's, and not handed to `map`.
  std::erase_if(functions_, [](const py::object& function) {
    return !PyCFunction_CheckExact(function.ptr()) ||
           (!watched_functions().contains(function.ptr()) && CallTrap::exists_for(function.ptr()));
  });
  for (const py::object& function : functions_) {
    watched_functions().try_emplace(function.ptr(), function, watched_call).first->second.hold();
  }
}

FunctionWatch::~FunctionWatch() {
  for (const py::object& function : functions_) {
    CallTrap& trap = watched_functions().at(function.ptr());
    trap.release();
    if (trap.is_held()) continue;
    trap.discard();
    watched_functions().erase(function.ptr());
  }
}

}  // namespace respool
