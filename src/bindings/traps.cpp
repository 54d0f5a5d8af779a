#include "bindings/traps.h"

#include <array>
#include <optional>

#include "bindings/call_trap.h"
#include "bindings/method_trap.h"

namespace respool {
namespace {

constexpr std::array kTrapped = {"tolist", "numpy", "data_ptr", "const_data_ptr", "untyped_storage", "storage_offset"};
constexpr std::array kAttributeBuiltins = {"getattr", "hasattr", "setattr", "delattr"};

std::array<MethodTrap, kTrapped.size()> method_traps;
std::array<std::optional<CallTrap>, kAttributeBuiltins.size()> builtin_traps;
int threads_armed = 0;
int threads_trapping = 0;
Traps::Wrapper lasting_wrapper = nullptr;
thread_local Traps::Listener* armed = nullptr;

template <size_t kIndex, typename... Arguments>
PyObject* trapped_method(PyObject* self, Arguments... arguments) {
  if (armed) armed->on_raw_access(kTrapped[kIndex], self);
  const auto original = [&] { return method_traps[kIndex].call(self, arguments...); };
  return lasting_wrapper ? lasting_wrapper(kTrapped[kIndex], self, original) : original();
}

template <size_t kIndex>
PyObject* trapped_builtin(PyObject*, PyObject* const* arguments, size_t count_and_flag, PyObject* keywords) {
  if (armed && PyVectorcall_NARGS(count_and_flag) >= 2) armed->on_attribute(arguments[1]);
  return builtin_traps[kIndex]->call(arguments, count_and_flag, keywords);
}

// One that something has replaced by Python code needs no trap, since that is traced.
template <size_t kIndex>
void hold_builtin() {
  static const py::handle builtins = py::module_::import("builtins").release();
  std::optional<CallTrap>& trap = builtin_traps[kIndex];
  if (!trap) {
    const py::object found = py::getattr(builtins, kAttributeBuiltins[kIndex], py::none());
    if (PyCFunction_Check(found.ptr())) trap.emplace(found, trapped_builtin<kIndex>);
  }
  if (trap) trap->hold();
}

template <size_t... kIndices>
void hold_builtins(std::index_sequence<kIndices...>) {
  (hold_builtin<kIndices>(), ...);
}

template <size_t... kIndices>
void install_all(std::index_sequence<kIndices...>) {
  static const py::handle tensor_class = py::object(py::module_::import("torch._C").attr("TensorBase")).release();
  (method_traps[kIndices].install(tensor_class, kTrapped[kIndices], trapped_method<kIndices, PyObject*>,
                                  trapped_method<kIndices, PyObject*, PyObject*>),
   ...);
}

}  // namespace

Traps::Traps(Listener& listener) {
  if (threads_trapping++ == 0) install_all(std::make_index_sequence<kTrapped.size()>());
  if (threads_armed++ == 0) hold_builtins(std::make_index_sequence<kAttributeBuiltins.size()>());
  armed = &listener;
}

void Traps::wrap_for_good(Wrapper wrapper) {
  if (std::exchange(lasting_wrapper, wrapper)) return;
  if (threads_trapping++ == 0) install_all(std::make_index_sequence<kTrapped.size()>());
}

Traps::~Traps() {
  armed = nullptr;
  if (--threads_armed == 0) {
    for (std::optional<CallTrap>& trap : builtin_traps) {
      if (trap) trap->release();
    }
  }
  if (--threads_trapping > 0) return;
  for (const MethodTrap& trap : method_traps) trap.remove();
}

}  // namespace respool
