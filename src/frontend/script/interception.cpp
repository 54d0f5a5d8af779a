#include "frontend/script/interception.h"

#include <algorithm>

#include "base/forks.h"
#include "base/names.h"
#include "base/scoped.h"
#include "frontend/cpython/errors.h"
#include "frontend/script/call_roles.h"
#include "frontend/script/exclusive_state.h"
#include "frontend/script/script_writer.h"
#include "frontend/script/store_windows.h"

namespace respool {
namespace {

using Kind = Instruction::Kind;

ThreadId intercepting_thread = 0;

// A class that is made meanwhile can inherit a handler, and a call can outlast the interception, so the originals stay.
ternaryfunc original_function_call = nullptr;
ternaryfunc original_class_call = nullptr;
ternaryfunc original_cache_call = nullptr;
ternaryfunc original_wrapper_call = nullptr;
ternaryfunc original_bound_wrapper_call = nullptr;
descrgetfunc original_property = nullptr;
PyMappingMethods original_items{};

// A function that has a trap of its own, as torch's factories have for the default device, is called through that.
PyObject* call_directly(PyObject* callable, PyObject* arguments, PyObject* keywords) {
  if (PyType_Check(callable)) return original_class_call(callable, arguments, keywords);
  const bool takes_tuple = PyCFunction_Check(callable) && !reinterpret_cast<PyCFunctionObject*>(callable)->vectorcall;
  return (takes_tuple ? original_function_call : PyVectorcall_Call)(callable, arguments, keywords);
}

py::object call_pinned(ternaryfunc call, PyObject* callable, PyObject* arguments, PyObject* keywords) {
  return owned(call(callable, pinned(arguments).ptr(), pinned(keywords).ptr()));
}

bool has_tracked(PyObject* object) {
  bool found = false;
  untracked(object, [&](PyObject*) { found = true; });
  return found;
}

// Numbers, and plain sequences of them.
bool has_only_numbers(PyObject* sequence, int depth = 0) {
  return std::ranges::all_of(items_of(sequence), [&](PyObject* item) {
    const bool is_sequence =
        (PyTuple_Check(item) || PyList_Check(item)) && Py_TYPE(item) == plain_type_of_sequence(item);
    return is_tracked(item) || is_number(item) || (depth == 0 && is_sequence && has_only_numbers(item, 1));
  });
}

py::object call_for_numbers(const Callee& callee, PyObject* callable, PyObject* arguments, PyObject* keywords) {
  if (!keywords && has_only_numbers(arguments) && has_tracked(arguments))
    return ScriptWriter::compute(callable, arguments);
  ScriptWriter* writer = ScriptWriter::current();
  if (!writer || callee.role != CallRole::Sum) return owned(call_directly(callable, arguments, keywords));
  const Scoped pins(writer->pins_floats, true);
  return owned(call_directly(callable, arguments, keywords));
}

py::object call_torch_function(Kind kind, std::string_view name, PyObject* callable, PyObject* arguments,
                               PyObject* keywords) {
  const auto run = [&](PyObject* plain_arguments, PyObject* plain_keywords) {
    PyObject* result = call_directly(callable, plain_arguments, plain_keywords);
    Tracer* tracer = kind == Kind::ToList && result ? ScriptWriter::tracer_of_thread() : nullptr;
    return tracer ? with_recorded_values(owned(result), tracer->recorder()).release().ptr() : result;
  };
  if (ScriptWriter* writer = ScriptWriter::current())
    return writer->call({kind, callable, name, arguments, keywords}, run);
  return owned(run(pinned(arguments).ptr(), pinned(keywords).ptr()));
}

// Tensor.__len__ is Python that reads the shape. `len` would turn its result into an int.
py::object length_of_tensor(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("__len__");
  const py::object method = borrowed(_PyType_Lookup(Py_TYPE(tensor), name));
  return PyFunction_Check(method.ptr()) ? method(py::handle(tensor)) : py::int_(py::len(tensor));
}

py::object make_size(PyObject* callable, PyObject* arguments, PyObject* keywords) {
  if (keywords || Py_SIZE(arguments) != 1) return call_pinned(call_directly, callable, arguments, keywords);
  const py::tuple given(borrowed(PyTuple_GET_ITEM(arguments, 0)));
  std::vector<py::object> items;
  for (const py::handle item : given) {
    PyObject* value = is_tracked(item.ptr()) ? value_of_tracked(item.ptr()) : item.ptr();
    if (!PyLong_CheckExact(value)) return call_pinned(call_directly, callable, py::make_tuple(given).ptr(), nullptr);
    items.push_back(borrowed(item.ptr()));
  }
  return make_sequence(size_type(), items);
}

py::object call_foreign(const Callee& callee, PyObject* callable, PyObject* arguments, PyObject* keywords) {
  ScriptWriter* writer = ScriptWriter::current();
  if (writer && callee.role == CallRole::Foreign && (holds_tensor(arguments) || holds_tensor(keywords))) {
    writer->refuse("it gives a tensor to " + std::string(callee.name));
  }
  if (writer && is_one_of(callee.name, {"_make_extobj", "seterrobj"})) writer->pins_floats = true;
  py::object result = call_pinned(call_directly, callable, arguments, keywords);
  // These give the device that was current, or -1.
  if (writer && callee.role == CallRole::Device && !result.equal(py::int_(-1)) &&
      !result.equal(py::handle(PyTuple_GET_ITEM(arguments, 0)))) {
    writer->refuse("it changes the current device");
  }
  return result;
}

py::object intercept_call(PyObject* callable, PyObject* arguments, PyObject* keywords) {
  using enum CallRole;
  const Callee callee = callee_of(callable);
  if (callee.method) {
    const py::object self = py::make_tuple(py::handle(PyCFunction_GET_SELF(callable)));
    return intercept_call(callee.method, owned(PySequence_Concat(self.ptr(), arguments)).ptr(), keywords);
  }
  const StoreWindows::Scope window([&] {
    const bool may_store = callee.role == Generic || callee.role == Foreign;
    return may_store ? stores_of_call(callable, callee.name, arguments, keywords) : nullptr;
  });
  PyObject* only = Py_SIZE(arguments) == 1 && !keywords ? PyTuple_GET_ITEM(arguments, 0) : nullptr;
  const bool is_of_tensor = only && is_tensor_type(Py_TYPE(only));
  switch (callee.role) {
    case Convert:
      if (is_of_tensor) return call_torch_function(Kind::Call, callee.name, callable, arguments, keywords);
      [[fallthrough]];
    case Pure:
    case Sum:
      return call_for_numbers(callee, callable, arguments, keywords);
    case Length:
      if (is_of_tensor && ScriptWriter::current()) return length_of_tensor(only);
      [[fallthrough]];
    case Generic:
      return owned(call_directly(callable, arguments, keywords));
    case TypeTest: {
      PyObject* last = Py_SIZE(arguments) > 0 ? PyTuple_GET_ITEM(arguments, Py_SIZE(arguments) - 1) : Py_None;
      const py::object given = is_tracked(last) ? untracked(arguments) : borrowed(arguments);
      return owned(call_directly(callable, given.ptr(), keywords));
    }
    case Size:
      return make_size(callable, arguments, keywords);
    case Layout:
      return call_torch_function(Kind::Layout, callee.name, callable, arguments, keywords);
    case ToList:
      return call_torch_function(Kind::ToList, callee.name, callable, arguments, keywords);
    case Torch:
      return call_torch_function(Kind::Call, callee.name, callable, arguments, keywords);
    default:
      return call_foreign(callee, callable, arguments, keywords);
  }
}

PyObject* on_any_call(PyObject* callable, PyObject* arguments, PyObject* keywords) {
  // C code that tests for an exact number, as json's does, is reached through some call.
  ExclusiveState::wait();
  if (intercepting_thread == 0) return call_directly(callable, arguments, keywords);
  return from_python([&] {
    return intercept_call(callable, arguments, keywords && PyDict_GET_SIZE(keywords) > 0 ? keywords : nullptr);
  });
}

// An lru_cache makes its key in another way for an exact int.
PyObject* on_cache_call(PyObject* cached, PyObject* arguments, PyObject* keywords) {
  return from_python([&] { return call_pinned(original_cache_call, cached, arguments, keywords); });
}

PyObject* on_ufunc_call(PyObject* ufunc, PyObject* arguments, PyObject* keywords) {
  const StoreWindows::Scope window(buffer_stores);
  return PyVectorcall_Call(ufunc, arguments, keywords);
}

// A slot that is called by its name, as `int.__add__` or `TensorBase.__len__`.
PyObject* on_wrapper_call(PyObject* wrapper, PyObject* arguments, PyObject* keywords) {
  return from_python([&] {
    PyTypeObject* owner = PyDescr_TYPE(wrapper);
    if (ScriptWriter* writer = ScriptWriter::current();
        writer && std::string_view(owner->tp_name) == "torch._C.TensorBase") {
      writer->refuse("it reaches torch in a way that a script cannot follow");
    }
    const StoreWindows::Scope window([&] { return stores_of_slot(wrapper); });
    const bool reads_numbers = owner == &PyLong_Type || owner == &PyFloat_Type;
    return reads_numbers ? call_pinned(original_wrapper_call, wrapper, arguments, keywords)
                         : owned(original_wrapper_call(wrapper, arguments, keywords));
  });
}

PyObject* on_property(PyObject* descriptor, PyObject* owner, PyObject* type) {
  ScriptWriter* writer = owner && is_tensor_type(Py_TYPE(owner)) ? ScriptWriter::current() : nullptr;
  const std::string_view name = writer ? text_of(PyDescr_NAME(descriptor)) : "";
  if (!writer || name.starts_with("__")) return original_property(descriptor, owner, type);
  return from_python([&] {
    // A mock run counts no writes.
    if (name == "_version") writer->refuse("it reads the version of a tensor");
    return writer->call({Kind::Property, descriptor, name, py::make_tuple(py::handle(owner)).ptr(), nullptr},
                        [&](PyObject*, PyObject*) { return original_property(descriptor, owner, type); });
  });
}

// A subclass's __torch_function__ is given a property as its bound `__get__`, which does not go through the slot.
PyObject* on_bound_wrapper_call(PyObject* wrapper, PyObject* arguments, PyObject* keywords) {
  PyObject* owner = Py_SIZE(arguments) > 0 ? PyTuple_GET_ITEM(arguments, 0) : Py_None;
  return from_python([&] {
    const StoreWindows::Scope window([&] { return stores_of_slot(wrapper); });
    if (!is_tensor_type(Py_TYPE(owner)) || !ScriptWriter::current())
      return owned(original_bound_wrapper_call(wrapper, arguments, keywords));
    const py::object self = py::handle(wrapper).attr("__self__");
    const bool is_getter = Py_IS_TYPE(self.ptr(), &PyGetSetDescr_Type) &&
                           text_of(py::object(py::handle(wrapper).attr("__name__")).ptr()) == "__get__";
    return owned(is_getter ? on_property(self.ptr(), owner, as_object(Py_TYPE(owner)))
                           : original_bound_wrapper_call(wrapper, arguments, keywords));
  });
}

py::object use_item(Kind kind, const py::tuple& operands) {
  const StoreWindows::Scope window;
  const auto run = [&](PyObject* plain, PyObject*) {
    PyObject** items = PySequence_Fast_ITEMS(plain);
    if (kind == Kind::GetItem) return original_items.mp_subscript(items[0], items[1]);
    return original_items.mp_ass_subscript(items[0], items[1], items[2]) == 0 ? Py_NewRef(Py_None) : nullptr;
  };
  if (ScriptWriter* writer = ScriptWriter::current())
    return writer->call({kind, Py_None, "indexing", operands.ptr(), nullptr}, run);
  return owned(run(pinned(operands.ptr()).ptr(), nullptr));
}

PyObject* on_get_item(PyObject* tensor, PyObject* index) {
  return from_python([&] { return use_item(Kind::GetItem, py::make_tuple(py::handle(tensor), py::handle(index))); });
}

int on_set_item(PyObject* tensor, PyObject* index, PyObject* value) {
  if (!value) return original_items.mp_ass_subscript(tensor, index, value);
  const auto done = py::reinterpret_steal<py::object>(from_python([&] {
    return use_item(Kind::SetItem, py::make_tuple(py::handle(tensor), py::handle(index), py::handle(value)));
  }));
  return done ? 0 : -1;
}

template <typename Slot>
void swap_slot(Slot& slot, Slot handler, Slot& original, bool is_set) {
  if (is_set && slot != handler) original = std::exchange(slot, handler);
  if (!is_set && slot == handler) slot = original;
}

// Without its flag, each object of a type is called through the type's slot.
void intercept_calls_of(PyTypeObject& type, ternaryfunc& original, bool is_set, ternaryfunc handler = on_any_call) {
  swap_slot(type.tp_call, handler, original, is_set);
  type.tp_flags = is_set ? type.tp_flags & ~Py_TPFLAGS_HAVE_VECTORCALL : type.tp_flags | Py_TPFLAGS_HAVE_VECTORCALL;
}

void set_interception(bool is_set) {
  static ternaryfunc original_method_call = nullptr;
  static PyTypeObject* const cache = type_named("functools", "_lru_cache_wrapper");
  static PyTypeObject* const bound_wrapper = type_named("types", "MethodWrapperType");
  static const std::array tensor_types = {type_named("torch", "Tensor"), type_named("torch.nn", "Parameter")};
  intercepting_thread = is_set ? current_thread() : 0;
  intercept_calls_of(PyCFunction_Type, original_function_call, is_set);
  intercept_calls_of(PyMethodDescr_Type, original_method_call, is_set);
  intercept_calls_of(PyType_Type, original_class_call, is_set);
  static ternaryfunc original_operator_call = nullptr;
  if (PyTypeObject* type = operator_function_type()) intercept_calls_of(*type, original_operator_call, is_set);
  static ternaryfunc original_ufunc_call = nullptr;
  if (PyTypeObject* type = ufunc_type()) intercept_calls_of(*type, original_ufunc_call, is_set, on_ufunc_call);
  swap_slot(cache->tp_call, on_cache_call, original_cache_call, is_set);
  swap_slot(PyWrapperDescr_Type.tp_call, on_wrapper_call, original_wrapper_call, is_set);
  swap_slot(bound_wrapper->tp_call, on_bound_wrapper_call, original_bound_wrapper_call, is_set);
  swap_slot(PyGetSetDescr_Type.tp_descr_get, on_property, original_property, is_set);
  for (PyTypeObject* type : tensor_types) {
    // A class whose indexing is not Tensor's is left alone, and a run that indexes it gets no script.
    PyMappingMethods& items = *type->tp_as_mapping;
    const bool is_tensors = type == tensor_types[0] || !is_set;
    if (is_tensors || items.mp_subscript == original_items.mp_subscript)
      swap_slot(items.mp_subscript, on_get_item, original_items.mp_subscript, is_set);
    if (is_tensors || items.mp_ass_subscript == original_items.mp_ass_subscript)
      swap_slot(items.mp_ass_subscript, on_set_item, original_items.mp_ass_subscript, is_set);
  }
}

void end_interception_left_by_forks() {
  static bool is_registered = false;
  if (std::exchange(is_registered, true)) return;
  set_interception(false);  // looks its types up, which must not happen in the middle of a run
  size_type();
  const py::cpp_function in_child([] {
    if (intercepting_thread != 0 && is_left_behind(intercepting_thread)) set_interception(false);
  });
  py::module_::import("os").attr("register_at_fork")(py::arg("after_in_child") = in_child);
}

}  // namespace

bool Interception::is_taken() {
  end_interception_left_by_forks();
  return intercepting_thread != 0;
}

Interception::Interception() { set_interception(true); }

Interception::~Interception() { set_interception(false); }

}  // namespace respool
