#include "frontend/bindings/entry.h"

#include <algorithm>
#include <array>

#include "frontend/bindings/devices.h"
#include "frontend/bindings/profiling.h"
#include "frontend/cpython/errors.h"
#include "frontend/region/budgeted_module.h"
#include "frontend/region/precision_scope.h"
#include "frontend/region/region_description.h"

namespace respool {
namespace {

struct Entry {
  PyObject base;
  PyObject* module;   // a weak reference, so that deleting a model frees it at once; null for a function
  PyObject* inner;    // the function or the method, or what replaced the module's call before; may be null
  PyObject* methods;  // a dict with the entries of the module's methods, by name; null until it is asked for
  bool is_method;
  Region* region;
  BudgetedModule* budgeted;  // null without a budget
};

Entry& entry_of(PyObject* self) { return *reinterpret_cast<Entry*>(self); }

// Code that copies a module's `__dict__`, as DataParallel does, copies its entry. The copy must run its own forward.
// The module that is being called is the `self` of nn.Module.__call__, which is the caller.
py::object calling_module(PyObject* self) {
  PyObject* owner = referent_of(entry_of(self).module);
  constexpr Py_ssize_t kOwnerAndCall = 2;
  PyFrameObject* frame = owner != Py_None && Py_REFCNT(self) <= kOwnerAndCall ? nullptr : PyEval_GetFrame();
  if (!frame) return borrowed(owner);
  py::object caller = owned(PyFrame_GetLocals(frame)).attr("get")("self");
  PyObject* attributes = is_module_type(Py_TYPE(caller.ptr())) ? dict_of(caller.ptr()) : nullptr;
  return attributes && PyDict_GetItem(attributes, entry_attribute()) == self ? caller : borrowed(owner);
}

// module._call_impl(*args, **kwargs), without the cost of nn.Module's __getattr__ hook and of a bound method.
py::object call_module(PyObject* module, PyObject* args, PyObject* kwargs) {
  static PyObject* const name = PyUnicode_InternFromString("_call_impl");
  const py::object function = borrowed(_PyType_Lookup(Py_TYPE(module), name));
  std::array<PyObject*, 16> stack = {module};
  const auto count = static_cast<size_t>(PyTuple_GET_SIZE(args));
  if (count >= stack.size() || !PyFunction_Check(function.ptr()) || PyDict_Contains(dict_of(module), name)) {
    return owned(PyObject_Call(py::handle(module).attr(name).ptr(), args, kwargs));
  }
  std::copy_n(&PyTuple_GET_ITEM(args, 0), count, stack.begin() + 1);
  return owned(PyObject_VectorcallDict(function.ptr(), stack.data(), count + 1, kwargs));
}

PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
  return from_python([&] {
    const Entry& entry = entry_of(self);
    const py::object target = entry.module ? calling_module(self) : borrowed(entry.inner);
    const ProfiledCall profiled(target.ptr());
    const auto call_python = [&](PyObject* positional, PyObject* keywords) {
      const Profile::PythonPart python;
      if (entry.is_method)
        return owned(PyObject_Call(owned(PyMethod_New(entry.inner, target.ptr())).ptr(), positional, keywords));
      return entry.inner ? owned(PyObject_Call(entry.inner, positional, keywords))
                         : call_module(target.ptr(), positional, keywords);
    };
    if (entry.module && target.ptr() != referent_of(entry.module)) return call_python(args, kwargs);
    const PrecisionScope precision(*entry.region->session());
    return call_with_device_rules(*entry.region->session(), entry.region->is_root(), [&] {
      const Invocation invocation{target.ptr(), args, kwargs, std::ref(call_python),
                                  entry.is_method ? entry.inner : nullptr};
      return entry.budgeted ? entry.budgeted->call(*entry.region, invocation) : entry.region->call(invocation);
    });
  });
}

PyObject* enter(PyObject* self, PyObject* args, PyObject* kwargs) {
  return from_python([&] {
    const auto body = [&] { return call(self, args, kwargs); };
    const Entry& entry = entry_of(self);
    const bool is_observed = entry.module && is_call_observed();
    if (is_observed && entry.is_method) {  // the observer is to see the modules that it calls
      return owned(PyObject_Call(owned(PyMethod_New(entry.inner, referent_of(entry.module))).ptr(), args, kwargs));
    }
    return py::reinterpret_steal<py::object>(is_observed ? call_observed(calling_module(self), body) : body());
  });
}

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
  return from_python([&] {
    PyObject* target = nullptr;
    PyObject* session = nullptr;
    PyObject* inner = nullptr;
    int is_root = 0;
    int is_method = 0;
    if (!PyArg_ParseTuple(args, "OOpO|p", &target, &session, &is_root, &inner, &is_method))
      throw py::error_already_set();
    py::object self = owned(type->tp_alloc(type, 0));
    Entry& entry = entry_of(self.ptr());
    entry.region = new Region(py::cast<std::shared_ptr<Session>>(session), is_root != 0);
    if (is_module_type(Py_TYPE(target))) {
      entry.module = owned(PyWeakref_NewRef(target, nullptr)).release().ptr();
      entry.inner = inner == Py_None ? nullptr : Py_NewRef(inner);
      entry.is_method = is_method != 0;
      if (entry.region->session()->budget) entry.budgeted = new BudgetedModule;
    } else {
      entry.inner = Py_NewRef(target);
    }
    return self;
  });
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  const Entry& entry = entry_of(self);
  Py_VISIT(entry.inner);
  Py_VISIT(entry.methods);
  // A function's entry is read as a Holder of the function alone.
  return entry.module && entry.region ? entry.region->traverse(visit, arg) : 0;
}

void destroy(PyObject* self) {
  PyObject_GC_UnTrack(self);
  PyTypeObject* type = Py_TYPE(self);
  Entry& entry = entry_of(self);
  {
    const py::error_scope pending;
    delete entry.region;
    delete entry.budgeted;
  }
  Py_XDECREF(entry.module);
  Py_XDECREF(entry.inner);
  Py_XDECREF(entry.methods);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* describe(PyObject* self, PyObject*) {
  return from_python([&] {
    const Entry& entry = entry_of(self);
    py::dict description = describe_region(*entry.region);
    description["budgeted_calls"] = entry.budgeted ? entry.budgeted->caller().calls : 0;
    description["uploaded_bytes"] = entry.budgeted ? entry.budgeted->caller().uploaded : 0;
    return description;
  });
}

PyObject* list_plans(PyObject* self, PyObject*) {
  return from_python([&] { return list_plans_of(*entry_of(self).region); });
}

PyObject* would_replay(PyObject* self, PyObject* args, PyObject* kwargs) {
  return from_python([&] {
    const Entry& entry = entry_of(self);
    const py::object target = borrowed(entry.module ? referent_of(entry.module) : entry.inner);
    const PrecisionScope precision(*entry.region->session());
    return py::bool_(!target.is_none() && entry.region->would_replay({target.ptr(), args, kwargs, nullptr}));
  });
}

// Pickles and deep copies of a module are plain: None in this place is what an untouched module has.
PyObject* reduce(PyObject*, PyObject*) { return Py_BuildValue("O()", Py_TYPE(Py_None)); }

PyObject* get_inner(PyObject* self, void*) { return Py_NewRef(entry_of(self).inner ? entry_of(self).inner : Py_None); }

PyObject* get_module(PyObject* self, void*) {
  return Py_NewRef(entry_of(self).module ? referent_of(entry_of(self).module) : Py_None);
}

PyObject* get_detached_entries(PyObject* self, void*) {
  return from_python([&] {
    py::list entries;
    for (const py::object& entry : entry_of(self).region->detached_entries()) entries.append(entry);
    return entries;
  });
}

PyObject* get_methods(PyObject* self, void*) {
  Entry& entry = entry_of(self);
  if (!entry.methods) entry.methods = PyDict_New();
  return Py_XNewRef(entry.methods);
}

PyObject* get_session(PyObject* self, void*) {
  return from_python([&] { return py::cast(entry_of(self).region->session()); });
}

PyObject* get_is_root(PyObject* self, void*) { return PyBool_FromLong(entry_of(self).region->is_root()); }

}  // namespace

void add_entry_type(py::module_& module) {
  static PyMethodDef methods[] = {{"describe", describe, METH_NOARGS, nullptr},
                                  {"list_plans", list_plans, METH_NOARGS, nullptr},
                                  {"would_replay", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(would_replay)),
                                   METH_VARARGS | METH_KEYWORDS, nullptr},
                                  {"__reduce__", reduce, METH_NOARGS, nullptr},
                                  {}};
  static PyGetSetDef properties[] = {{"inner", get_inner, nullptr, nullptr, nullptr},
                                     {"module", get_module, nullptr, nullptr, nullptr},
                                     {"detached_entries", get_detached_entries, nullptr, nullptr, nullptr},
                                     {"methods", get_methods, nullptr, nullptr, nullptr},
                                     {"session", get_session, nullptr, nullptr, nullptr},
                                     {"is_root", get_is_root, nullptr, nullptr, nullptr},
                                     {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                                {Py_tp_call, reinterpret_cast<void*>(enter)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                {Py_tp_methods, methods},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec = {"respool._engine.Entry", sizeof(Entry), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE, slots};
  const py::object type = owned(PyType_FromSpec(&spec));
  register_holder(reinterpret_cast<PyTypeObject*>(type.ptr()));
  set_entry_type(reinterpret_cast<PyTypeObject*>(type.ptr()));
  module.attr("Entry") = type;
}

}  // namespace respool
