#include "frontend/guards/state_reader.h"

#include <span>

#include "frontend/guards/fields.h"

namespace respool {
namespace {

PyTypeObject* entry_type = nullptr;

bool passes(const NameFilter& filter, PyObject* key) {
  if (filter.left_out && has_name(filter.left_out, key)) return false;
  return !filter.names || has_name(filter.names, key) == (filter.mode == NameFilter::Mode::Only);
}

void read_entries(PyObject* dict, const NameFilter& filter, Reading& out) {
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
    if ((is_entry(value) && key == entry_attribute()) || !passes(filter, key)) continue;
    out.objects.push_back(key);
    out.objects.push_back(value);
  }
}

void read_function(PyFunctionObject* function, const NameFilter& filter, Reading& out) {
  out.words.push_back(reinterpret_cast<int64_t>(function->func_globals));
  out.objects.insert(out.objects.end(),
                     {function->func_code, function->func_dict, function->func_defaults, function->func_kwdefaults});
  if (!function->func_closure) return;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(function->func_closure); ++i) {
    const bool is_left_out = filter.left_out && PySet_Contains(filter.left_out.ptr(), py::int_(i).ptr()) == 1;
    out.objects.push_back(is_left_out ? nullptr : PyCell_GET(PyTuple_GET_ITEM(function->func_closure, i)));
  }
}

void read_sequence(PyObject* sequence, Reading& out) {
  PyObject** items = PySequence_Fast_ITEMS(sequence);
  out.objects.insert(out.objects.end(), items, items + PySequence_Fast_GET_SIZE(sequence));
}

// The names count even if the code does not name them, since `repr` reads them.
void read_class(const PyHeapTypeObject& made, Reading& out) {
  out.words.push_back(reinterpret_cast<int64_t>(made.ht_type.tp_dict));
  read_sequence(made.ht_type.tp_mro, out);
  out.objects.insert(out.objects.end(), {made.ht_name, made.ht_qualname});
}

void read_set(PyObject* set, Reading& out) {
  if (PySet_GET_SIZE(set) == 0) return;
  const py::object iterator = owned(PySet_Type.tp_iter(set));
  while (const auto item = py::reinterpret_steal<py::object>(PyIter_Next(iterator.ptr())))
    out.objects.push_back(item.ptr());
}

void read_contents(PyObject* object, ObjectKind kind, const NameFilter& filter, TensorExtras extras, Reading& out) {
  PyObject* value = nullptr;
  switch (kind) {
    case ObjectKind::Tensor:
      append_layout(object, out.words);
      append_location(object, out.words);
      append_extras(object, extras, out.words);
      return out.objects.push_back(dict_of(object));
    case ObjectKind::Generator:
      return out.words.push_back(reinterpret_cast<int64_t>(generator_identity(object)));
    case ObjectKind::Tuple:
    case ObjectKind::List:
      return read_sequence(object, out);
    case ObjectKind::Set:
      return read_set(object, out);
    case ObjectKind::Dict:  // a defaultdict
      return out.objects.push_back(native_attribute(object, "default_factory").ptr());
    case ObjectKind::Function:
      return read_function(reinterpret_cast<PyFunctionObject*>(object), filter, out);
    case ObjectKind::Builtin:
      out.words.push_back(reinterpret_cast<int64_t>(reinterpret_cast<PyCFunctionObject*>(object)->m_ml));
      return out.objects.push_back(reinterpret_cast<PyCFunctionObject*>(object)->m_self);
    case ObjectKind::Class:
      return read_class(*reinterpret_cast<PyHeapTypeObject*>(object), out);
    case ObjectKind::Module:
      return out.words.push_back(reinterpret_cast<int64_t>(PyModule_GetDict(object)));
    case ObjectKind::Holder:
      for (PyObject* held : held_by(object)) out.objects.push_back(held);
      if (is_deque(object)) out.words.push_back(py::hash(native_attribute(object, "maxlen")));
      return;
    case ObjectKind::MemoLink:
      out.objects = {reinterpret_cast<MemoLink*>(object)->key, reinterpret_cast<MemoLink*>(object)->result};
      return;
    case ObjectKind::ContextVar:
      PyContextVar_Get(object, nullptr, &value);
      return out.objects.push_back(py::reinterpret_steal<py::object>(value).ptr());
    case ObjectKind::WeakRef:
      return out.objects.push_back(referent_of(object));
    case ObjectKind::ThreadLocal:
      return read_entries(dict_of_thread_local(object).ptr(), {}, out);  // each thread has a dict of its own
    case ObjectKind::Bytes:
      out.readable = append_bytes(object, out.words);
      return;
    default:
      out.readable = kind != ObjectKind::Opaque;
  }
}

void probe_with_dict_pointer(PyObject* object, Probes& probes) {
  PyObject** dict = _PyObject_GetDictPtr(object);
  dict ? probes.add_object(object, dict) : probes.add_object(object);
}

void probe_fields(PyObject* object, Probes& probes) {
  probes.add(object + 1, native_base(Py_TYPE(object))->tp_basicsize - sizeof(PyObject));
}

const Py_ssize_t& length_of(PyObject* sequence) { return reinterpret_cast<PyVarObject*>(sequence)->ob_size; }

// The length must have been probed.
void probe_items(PyObject* sequence, Probes& probes) {
  if (PySequence_Fast_GET_SIZE(sequence) == 0) return;
  if (PyList_Check(sequence)) probes.add(reinterpret_cast<PyListObject*>(sequence)->ob_item);
  probes.add(PySequence_Fast_ITEMS(sequence), PySequence_Fast_GET_SIZE(sequence) * sizeof(PyObject*));
}

void probe_function(const PyFunctionObject& function, Probes& probes) {
  for (PyObject* const* field : {&function.func_globals, &function.func_code, &function.func_dict,
                                 &function.func_defaults, &function.func_kwdefaults, &function.func_closure}) {
    probes.add(*field);
  }
  if (!function.func_closure) return;
  probes.add(length_of(function.func_closure));
  probe_items(function.func_closure, probes);
  for (const py::handle cell : py::handle(function.func_closure))
    probes.add(reinterpret_cast<PyCellObject*>(cell.ptr())->ob_ref);
}

void probe_class(const PyHeapTypeObject& made, Probes& probes) {
  const PyTypeObject& type = made.ht_type;
  for (PyObject* const* field : {&type.tp_dict, &type.tp_mro, &made.ht_name, &made.ht_qualname}) probes.add(*field);
  probes.add(length_of(type.tp_mro));
  probe_items(type.tp_mro, probes);
}

bool probe_contents(PyObject* object, ObjectKind kind, TensorExtras extras, Probes& probes) {
  switch (kind) {
    case ObjectKind::Tensor:
      return !extras.any() && probes.tensors().add(object);
    case ObjectKind::Tuple:
    case ObjectKind::List:
      probes.add_object(object, &length_of(object));
      probe_items(object, probes);
      return true;
    case ObjectKind::Set:
      probes.add_object(object, &reinterpret_cast<PySetObject*>(object)->used);
      return PySet_GET_SIZE(object) == 0;
    case ObjectKind::Module:
      probe_with_dict_pointer(object, probes);
      return true;
    default:
      probes.add_object(object);
  }
  switch (kind) {
    case ObjectKind::Function:
      probe_function(*reinterpret_cast<PyFunctionObject*>(object), probes);
      return true;
    case ObjectKind::Builtin:
      probes.add(reinterpret_cast<PyCFunctionObject*>(object)->m_ml);
      probes.add(reinterpret_cast<PyCFunctionObject*>(object)->m_self);
      return true;
    case ObjectKind::Class:
      probe_class(*reinterpret_cast<PyHeapTypeObject*>(object), probes);
      return true;
    case ObjectKind::WeakRef:
      probes.add(reinterpret_cast<PyWeakReference*>(object)->wr_object);
      return true;
    case ObjectKind::MemoLink:
      probes.add(reinterpret_cast<MemoLink*>(object)->key);
      probes.add(reinterpret_cast<MemoLink*>(object)->result);
      return true;
    case ObjectKind::Holder:  // all but a deque have their references in their own fields
      probe_fields(object, probes);
      return !is_deque(object);
    default:
      return kind == ObjectKind::Opaque;
  }
}

}  // namespace

bool probe_part(PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter, TensorExtras extras,
                Probes& probes) {
  if (part == StatePart::Entries) return false;
  if (part == StatePart::Contents) return probe_contents(object, kind, extras, probes);
  if (part == StatePart::Fields) {
    const std::vector<Field> fields = named_fields(object, kind, filter.names);
    if (fields.empty()) return false;
    probes.add_object(object, fields[0].slot);
    for (const Field& field : std::span(fields).subspan(1)) probes.add(*field.slot);
    return true;
  }
  if (part == StatePart::Order) {
    probes.add_object(object);
    probe_fields(object, probes);  // one of them counts the changes of its order
    return true;
  }
  probe_with_dict_pointer(object, probes);
  for_each_slot(object, [&](const char*, PyObject* const& slot) { probes.add(slot); });
  return true;
}

void read_part(PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter, TensorExtras extras,
               Reading& out) {
  out.objects.clear();
  out.words.clear();
  out.readable = true;
  switch (part) {
    case StatePart::Attributes:
      out.objects.push_back(dict_of(object));
      return for_each_slot(object, [&](const char*, PyObject* value) { out.objects.push_back(value); });
    case StatePart::Contents:
      return read_contents(object, kind, filter, extras, out);
    case StatePart::Entries:
      return read_entries(object, filter, out);
    case StatePart::Fields:
      for (const Field& field : named_fields(object, kind, filter.names)) out.objects.push_back(*field.slot);
      return;
    case StatePart::Order:
      out.objects = ordered_keys(object);
  }
}

py::object dict_of_thread_local(PyObject* local) {
  static const py::handle name = py::str("__dict__").release();
  return owned(native_base(Py_TYPE(local))->tp_getattro(local, name.ptr()));
}

PyObject* entry_attribute() {
  static PyObject* const name = PyUnicode_InternFromString("_compiled_call_impl");
  return name;
}

void set_entry_type(PyTypeObject* type) { entry_type = type; }

bool is_entry(PyObject* object) { return Py_TYPE(object) == entry_type; }

}  // namespace respool
