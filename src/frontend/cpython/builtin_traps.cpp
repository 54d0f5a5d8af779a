// The traps on Python's builtins that take a name, or that turn an object's address into a number.
#include <c10/util/ScopeExit.h>

#include <array>
#include <optional>

#include "frontend/cpython/attribute_paths.h"
#include "frontend/cpython/call_trap.h"
#include "frontend/cpython/method_trap.h"
#include "frontend/cpython/object_kind.h"
#include "frontend/cpython/traps.h"

namespace respool {
namespace {

constexpr std::array kTrappedBuiltins = {"getattr", "hasattr", "setattr", "delattr", "id", "hash"};
constexpr std::array kFormatMethods = {"format", "format_map"};

std::array<std::optional<CallTrap>, kTrappedBuiltins.size()> builtin_traps;
std::array<MethodTrap, kFormatMethods.size()> format_traps;
thread_local bool is_hashing = false;

// C code hashes the items of these. Where a `__hash__` is written in Python, its own calls are trapped.
void report_hashed(PyObject* object, Traps::Listener& listener) {
  const ObjectKind kind = kind_of(object);
  if (kind == ObjectKind::Value) return;
  if (kind != ObjectKind::Tuple) listener.on_identity(object, true);
  if (kind == ObjectKind::WeakRef) listener.on_identity(referent_of(object), true);
  if (kind != ObjectKind::Tuple && kind != ObjectKind::Set && kind != ObjectKind::Holder) return;
  if (Py_EnterRecursiveCall(" while hashing") != 0) throw py::error_already_set();
  const auto leave = c10::make_scope_exit(Py_LeaveRecursiveCall);
  for (PyObject* item : held_by(object)) report_hashed(item, listener);
}

template <size_t kIndex>
PyObject* trapped_builtin(PyObject*, PyObject* const* arguments, size_t count_and_flag, PyObject* keywords) {
  constexpr std::string_view kName = kTrappedBuiltins[kIndex];
  const Py_ssize_t count = PyVectorcall_NARGS(count_and_flag);
  const auto report = [&](Traps::Listener& listener) {
    if (kName.ends_with("attr") && count >= 2) listener.on_attribute(arguments[1]);
    if (kName == "id" && count == 1) listener.on_identity(arguments[0], is_hashing);
    if (kName == "hash" && count == 1) report_hashed(arguments[0], listener);
  };
  if (!Traps::notify(report)) return nullptr;
  const bool was_hashing = std::exchange(is_hashing, is_hashing || kName == "hash");
  PyObject* result = builtin_traps[kIndex]->call(arguments, count_and_flag, keywords);
  is_hashing = was_hashing;
  return result;
}

template <size_t kIndex, typename... Arguments>
PyObject* trapped_format(PyObject* self, Arguments... arguments) {
  const auto report = [&](Traps::Listener& listener) {
    for (const py::str& name : attributes_in_format(text_of(self))) listener.on_attribute(name.ptr());
  };
  return Traps::notify(report) ? format_traps[kIndex].call(self, arguments...) : nullptr;
}

// A builtin that something has replaced by Python code needs no trap, since that is traced.
template <size_t kIndex>
void set_builtin_trap(bool is_set) {
  static const py::handle builtins = py::module_::import("builtins").release();
  std::optional<CallTrap>& trap = builtin_traps[kIndex];
  if (!trap && is_set) {
    const py::object found = py::getattr(builtins, kTrappedBuiltins[kIndex], py::none());
    if (PyCFunction_Check(found.ptr())) trap.emplace(found, trapped_builtin<kIndex>);
  }
  if (trap) is_set ? trap->hold() : trap->release();
}

template <size_t kIndex>
void set_format_trap(bool is_set) {
  if (!is_set) return format_traps[kIndex].remove();
  format_traps[kIndex].install(as_object(&PyUnicode_Type), kFormatMethods[kIndex], trapped_format<kIndex, PyObject*>,
                               trapped_format<kIndex, PyObject*, PyObject*>);
}

}  // namespace

void set_builtin_traps(bool are_set) {
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) { (set_builtin_trap<kIndices>(are_set), ...); }
  (std::make_index_sequence<kTrappedBuiltins.size()>());
  set_format_trap<0>(are_set);
  set_format_trap<1>(are_set);
}

}  // namespace respool
