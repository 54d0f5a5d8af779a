#include "frontend/script/call_roles.h"

#include "base/names.h"
#include "frontend/cpython/object_kind.h"
#include "frontend/cpython/torch_objects.h"
#include "frontend/trace/builtin_rules.h"

namespace respool {
namespace {

bool is_of_pythons_own(std::string_view type) {
  if (is_one_of(type, {"int", "float", "complex"})) return false;
  return type.find('.') == std::string_view::npos ||
         starts_with_one_of(type, {"collections.", "_collections.", "itertools.", "functools.", "operator.", "types.",
                                   "_contextvars.", "weakref.", "_thread.", "typing."});
}

CallRole role_of_function(std::string_view module, std::string_view name) {
  using enum CallRole;
  if (module == "builtins") {
    if (name == "len" || name == "sum") return name == "len" ? Length : Sum;
    return is_one_of(name, {"min", "max", "round"}) ? Pure : Generic;
  }
  if (module == "math") return is_one_of(name, {"sumprod", "dist", "hypot"}) ? Foreign : Pure;
  if (module == "_abc") return TypeTest;
  if (is_one_of(module, {"_operator", "itertools", "_functools", "_collections", "_bisect", "_heapq", "_weakref", "sys",
                         "_typing", "_contextvars"})) {
    return Generic;
  }
  if (module.starts_with("respool.")) return Own;
  if (!module.starts_with("torch")) return Foreign;
  if (name.starts_with("_has_torch_function") || name == "_disabled_torch_function_impl") return Generic;
  // These check a custom operator, or go on to its Python kernel.
  if (is_one_of(name, {"_any_requires_grad", "redispatch_boxed"})) return Generic;
  return is_one_of(name, {"_cuda_exchangeDevice", "_cuda_maybeExchangeDevice"}) ? Device : Torch;
}

CallRole role_of_method(PyTypeObject* type, std::string_view name) {
  using enum CallRole;
  const std::string_view owner = native_base(type)->tp_name;
  if (owner == "torch._C._VariableFunctionsClass") return Torch;
  if (owner == "torch.Size") return name == "numel" ? Pure : Generic;
  // An autograd.Function hands its arguments to Python, and a tracked number sees to itself.
  if (owner == "torch._C._FunctionBase" || owner.starts_with("respool.Tracked")) return Generic;
  if (owner != "torch._C.TensorBase") return is_of_pythons_own(owner) ? Generic : Foreign;
  if (name == "tolist") return ToList;
  return is_one_of(name, {"size", "stride", "dim", "ndimension", "numel", "nelement", "is_contiguous", "element_size",
                          "is_floating_point", "is_complex"})
             ? Layout
             : Torch;
}

CallRole role_of_class(PyTypeObject* type) {
  using enum CallRole;
  if (type == &PyType_Type) return TypeTest;
  if (type == &PyLong_Type || type == &PyFloat_Type) return Convert;
  if (type == size_type()) return Size;
  return PyType_IsSubtype(type, &PyTuple_Type) || is_of_pythons_own(native_base(type)->tp_name) ? Generic : Foreign;
}

// The method of a C class from which a bound one was made, or null.
PyObject* descriptor_behind(PyObject* self, const PyMethodDef* definition) {
  PyObject* found = _PyType_Lookup(native_base(Py_TYPE(self)), py::str(definition->ml_name).ptr());
  const bool is_it = found && Py_IS_TYPE(found, &PyMethodDescr_Type) &&
                     reinterpret_cast<PyMethodDescrObject*>(found)->d_method == definition;
  return is_it ? found : nullptr;
}

PyTypeObject* vectorcall_type_named(std::string_view name) {
  for (const py::handle each : py::handle(as_object(&PyBaseObject_Type)).attr("__subclasses__")()) {
    auto* type = reinterpret_cast<PyTypeObject*>(each.ptr());
    if (type->tp_name == name && (type->tp_flags & Py_TPFLAGS_HAVE_VECTORCALL)) return type;
  }
  return nullptr;
}

}  // namespace

PyTypeObject* operator_function_type() {
  static PyTypeObject* const found = vectorcall_type_named("torch._C._PyObjectDispatchFunc");
  return found;
}

PyTypeObject* ufunc_type() {
  static PyTypeObject* const found = vectorcall_type_named("numpy.ufunc");
  return found;
}

Callee callee_of(PyObject* callable) {
  if (PyType_Check(callable)) {
    auto* type = reinterpret_cast<PyTypeObject*>(callable);
    return {role_of_class(type), type->tp_name};
  }
  if (Py_TYPE(callable) == operator_function_type()) return {CallRole::Torch, "an operator"};
  if (!PyCFunction_Check(callable)) {
    const char* name = reinterpret_cast<PyMethodDescrObject*>(callable)->d_method->ml_name;
    return {role_of_method(PyDescr_TYPE(callable), name), name};
  }
  const auto [name, owner, self] = identify(callable);
  if (!self) return {role_of_function(owner, name), name};
  if (PyType_Check(self) && name.starts_with("__")) return {CallRole::Generic, name};  // one of `type`'s
  Callee callee{role_of_method(PyType_Check(self) ? reinterpret_cast<PyTypeObject*>(self) : Py_TYPE(self), name), name};
  if (is_tensor_type(Py_TYPE(self)) || Py_TYPE(self) == size_type()) {
    callee.method = descriptor_behind(self, reinterpret_cast<PyCFunctionObject*>(callable)->m_ml);
    if (!callee.method && is_tensor_type(Py_TYPE(self))) callee.role = CallRole::Generic;  // one of `object`'s
  }
  return callee;
}

}  // namespace respool
