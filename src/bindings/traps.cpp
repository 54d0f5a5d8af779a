#include "bindings/traps.h"

#include <array>

namespace respool {
namespace {

constexpr size_t kTensorMethods = 6;  // the first of these; the others are built-in functions
constexpr std::array kTrapped = {"tolist",         "numpy",   "data_ptr", "const_data_ptr", "untyped_storage",
                                 "storage_offset", "getattr", "hasattr",  "setattr",        "delattr"};

// The C function behind a name is swapped, not the attribute: the guards would take that for a change.
struct Patch {
  PyMethodDef* definition = nullptr;
  PyCFunction original = nullptr;
};

std::array<Patch, kTrapped.size()> patches;
int threads_trapping = 0;
Traps::Wrapper lasting_wrapper = nullptr;
thread_local Traps::Listener* armed = nullptr;

template <typename... Arguments>
PyObject* call_original(size_t index, Arguments... arguments) {
  return reinterpret_cast<PyObject* (*)(Arguments...)>(reinterpret_cast<void*>(patches[index].original))(arguments...);
}

template <size_t kIndex, typename... Arguments>
PyObject* trapped_method(PyObject* self, Arguments... arguments) {
  if (armed) armed->on_raw_access(kTrapped[kIndex], self);
  const auto original = [&] { return call_original(kIndex, self, arguments...); };
  return lasting_wrapper ? lasting_wrapper(kTrapped[kIndex], self, original) : original();
}

template <size_t kIndex>
PyObject* trapped_builtin(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  if (armed && count >= 2) armed->on_attribute(arguments[1]);
  return call_original(kIndex, module, arguments, count);
}

// Null if this version has no such function, or something has replaced it by Python code, which is traced.
PyMethodDef* definition_of(size_t index) {
  static const py::handle tensor_class = py::object(py::module_::import("torch._C").attr("TensorBase")).release();
  static const py::handle builtins = py::module_::import("builtins").release();
  const py::object found = py::getattr(index < kTensorMethods ? tensor_class : builtins, kTrapped[index], py::none());
  if (Py_TYPE(found.ptr()) == &PyMethodDescr_Type) return reinterpret_cast<PyMethodDescrObject*>(found.ptr())->d_method;
  const bool is_builtin = PyCFunction_Check(found.ptr()) && PyCFunction_GET_FLAGS(found.ptr()) == METH_FASTCALL;
  return is_builtin ? reinterpret_cast<PyCFunctionObject*>(found.ptr())->m_ml : nullptr;
}

template <size_t kIndex>
void install() {
  PyMethodDef* definition = definition_of(kIndex);
  if (!definition) return;
  void* trap = reinterpret_cast<void*>(trapped_builtin<kIndex>);
  if (kIndex < kTensorMethods) {
    trap = definition->ml_flags & METH_KEYWORDS ? reinterpret_cast<void*>(trapped_method<kIndex, PyObject*, PyObject*>)
                                                : reinterpret_cast<void*>(trapped_method<kIndex, PyObject*>);
  }
  patches[kIndex] = {definition, std::exchange(definition->ml_meth, reinterpret_cast<PyCFunction>(trap))};
}

template <size_t... kIndices>
void install_all(std::index_sequence<kIndices...>) {
  (install<kIndices>(), ...);
}

}  // namespace

Traps::Traps(Listener& listener) {
  if (threads_trapping++ == 0) install_all(std::make_index_sequence<kTrapped.size()>());
  armed = &listener;
}

void Traps::wrap_for_good(Wrapper wrapper) {
  if (std::exchange(lasting_wrapper, wrapper)) return;
  if (threads_trapping++ == 0) install_all(std::make_index_sequence<kTrapped.size()>());
}

Traps::~Traps() {
  armed = nullptr;
  if (--threads_trapping > 0) return;
  for (const Patch& patch : patches) {
    if (patch.definition) patch.definition->ml_meth = patch.original;
  }
}

}  // namespace respool
