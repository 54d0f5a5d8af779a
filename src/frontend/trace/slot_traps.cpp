// The traps on the slots through which Python reads C properties, and calls classes, caches and `__getattribute__`.
#include "base/names.h"
#include "frontend/cpython/attribute_paths.h"
#include "frontend/cpython/object_kind.h"
#include "frontend/cpython/torch_objects.h"
#include "frontend/cpython/traps.h"
#include "frontend/trace/builtin_rules.h"

namespace respool {
namespace {

// A subclass that is made while a trap is set inherits it for good, so each handler must always work.
struct SlotTrap {
  ternaryfunc* slot = nullptr;
  ternaryfunc original = nullptr;

  void set(ternaryfunc& place, ternaryfunc handler, bool is_set) {
    if (!slot) *this = {&place, place};
    *slot = is_set ? handler : original;
  }
};

SlotTrap getset_trap;
SlotTrap member_trap;
SlotTrap class_trap;
SlotTrap slot_wrapper_trap;
SlotTrap method_wrapper_trap;
SlotTrap cache_trap;

// Reports on a result that the caller is to get.
PyObject* notify_of_result(PyObject* result, c10::function_ref<void(Traps::Listener&)> report) {
  if (result && !Traps::notify(report)) Py_CLEAR(result);
  return result;
}

void report_property(PyObject* descriptor, PyObject* owner, PyObject* value, Traps::Listener& listener) {
  const std::string_view name = text_of(PyDescr_NAME(descriptor));
  if (name == "__dict__") listener.on_dict_read(owner);
  if (name == "__context__") listener.on_getter(handled_exception_getter());
  if (auto fallback_reason = fallback_for_property(owner, name, value))
    listener.on_unguardable(std::move(*fallback_reason));
}

template <SlotTrap& kTrap>
PyObject* trapped_property(PyObject* descriptor, PyObject* owner, PyObject* type) {
  PyObject* value = kTrap.original(descriptor, owner, type);
  if (!owner) return value;
  return notify_of_result(value,
                          [&](Traps::Listener& listener) { report_property(descriptor, owner, value, listener); });
}

// A C property's `__get__`, as `annotationlib` keeps one, needs neither the property's name nor its slot.
void report_get(PyObject* wrapper, PyObject* arguments, PyObject* value, Traps::Listener& listener) {
  std::vector<PyObject*> operands(items_of(arguments).begin(), items_of(arguments).end());
  if (!Py_IS_TYPE(wrapper, &PyWrapperDescr_Type))
    operands.insert(operands.begin(), py::getattr(wrapper, "__self__").ptr());
  PyObject* descriptor = operands[0];
  if (!Py_IS_TYPE(descriptor, &PyGetSetDescr_Type) && !Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) return;
  if (operands[1] == Py_None) return;
  listener.on_attribute(PyDescr_NAME(descriptor));
  report_property(descriptor, operands[1], value, listener);
}

descrsetfunc original_setter = nullptr;

int trapped_setter(PyObject* descriptor, PyObject* owner, PyObject* value) {
  const auto report = [&](Traps::Listener& listener) { listener.on_property_assignment(owner); };
  return Traps::notify(report) ? original_setter(descriptor, owner, value) : -1;
}

PyObject* trapped_class(PyObject* type, PyObject* arguments, PyObject* keywords) {
  PyObject* made = class_trap.original(type, arguments, keywords);
  return notify_of_result(made, [&](Traps::Listener& listener) {
    for (const py::str& name : attributes_read_by(made)) listener.on_attribute(name.ptr());
    if (auto fallback_reason = fallback_for_new(made)) listener.on_unguardable(std::move(*fallback_reason));
  });
}

template <SlotTrap& kTrap>
PyObject* trapped_wrapper(PyObject* wrapper, PyObject* arguments, PyObject* keywords) {
  bool gets = false;
  const auto report = [&](Traps::Listener& listener) {
    const py::object name = py::handle(wrapper).attr("__name__");
    gets = text_of(name.ptr()) == "__get__";
    if (!is_one_of(text_of(name.ptr()), {"__getattribute__", "__setattr__", "__delattr__"})) return;
    for (const py::handle argument : py::handle(arguments)) listener.on_attribute(argument.ptr());
  };
  PyObject* result = Traps::notify(report) ? kTrap.original(wrapper, arguments, keywords) : nullptr;
  if (!gets) return result;
  return notify_of_result(result, [&](Traps::Listener& listener) { report_get(wrapper, arguments, result, listener); });
}

// A cache of size 0 keeps nothing.
int64_t misses_of(PyObject* cached) {
  const py::object info = py::type::handle_of(cached).attr("cache_info")(py::handle(cached));
  return py::object(info.attr("maxsize")).equal(py::int_(0)) ? 0 : info.attr("misses").cast<int64_t>();
}

PyObject* trapped_cache(PyObject* cached, PyObject* arguments, PyObject* keywords) {
  int64_t misses = 0;
  if (!Traps::notify([&](Traps::Listener&) { misses = misses_of(cached); })) return nullptr;
  return notify_of_result(cache_trap.original(cached, arguments, keywords), [&](Traps::Listener& listener) {
    if (misses_of(cached) != misses) listener.on_cache_miss(cached);
  });
}

}  // namespace

void set_slot_traps(bool are_set) {
  static PyTypeObject* const method_wrapper = type_named("types", "MethodWrapperType");
  static PyTypeObject* const cache = type_named("functools", "_lru_cache_wrapper");
  getset_trap.set(PyGetSetDescr_Type.tp_descr_get, trapped_property<getset_trap>, are_set);
  if (!original_setter) original_setter = PyGetSetDescr_Type.tp_descr_set;
  PyGetSetDescr_Type.tp_descr_set = are_set ? trapped_setter : original_setter;
  member_trap.set(PyMemberDescr_Type.tp_descr_get, trapped_property<member_trap>, are_set);
  class_trap.set(PyType_Type.tp_call, trapped_class, are_set);
  slot_wrapper_trap.set(PyWrapperDescr_Type.tp_call, trapped_wrapper<slot_wrapper_trap>, are_set);
  method_wrapper_trap.set(method_wrapper->tp_call, trapped_wrapper<method_wrapper_trap>, are_set);
  cache_trap.set(cache->tp_call, trapped_cache, are_set);
}

}  // namespace respool
