#include "frontend/trace/python_kernels.h"

#include <algorithm>

#include "frontend/cpython/object_kind.h"

namespace respool {
namespace {

bool is_operand(PyObject* object, bool is_item = false) {
  if (PyList_CheckExact(object) && !is_item)
    return std::ranges::all_of(items_of(object), [](PyObject* item) { return is_operand(item, true); });
  const ObjectKind kind = kind_of(object);
  return kind == ObjectKind::Tensor || kind == ObjectKind::Value || kind == ObjectKind::Token;
}

}  // namespace

// The dispatcher tells nobody of a new kernel for an operator that it knows.
PyObject* kernel_registrations_getter() {
  static int64_t registrations = 0;
  static PyObject* const getter = [] {
    const py::handle library = object_named("torch._C", "_DispatchModule");
    for (const char* name : {"impl", "reset"}) {
      const auto count = [original = py::object(library.attr(name)).release()](const py::args& arguments,
                                                                               const py::kwargs& keywords) {
        ++registrations;
        return original(*arguments, **keywords);
      };
      library.attr(name) = owned(PyInstanceMethod_New(py::cpp_function(count).ptr()));
    }
    return py::cpp_function([] { return registrations; }).release().ptr();
  }();
  return getter;
}

bool has_only_arguments_of_op(PyFrameObject* frame, size_t count) {
  const py::object held = owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const auto* code = reinterpret_cast<PyCodeObject*>(held.ptr());
  const py::tuple names = held.attr("co_varnames");
  const py::object locals = owned(PyFrame_GetLocals(frame));
  const py::list all;
  size_t next = 0;
  while (std::cmp_less(next, code->co_argcount + code->co_kwonlyargcount)) all.attr("append")(locals[names[next++]]);
  if (code->co_flags & CO_VARARGS) all.attr("extend")(locals[names[next++]]);
  if (code->co_flags & CO_VARKEYWORDS) all.attr("extend")(locals[names[next]].attr("values")());
  return all.size() <= count &&
         std::ranges::all_of(items_of(all.ptr()), [](PyObject* each) { return is_operand(each); });
}

py::object definition_of_operator(const py::handle& name) {
  return py::handle(object_named("torch._library.custom_ops", "OPDEFS")).attr("get")(name);
}

}  // namespace respool
