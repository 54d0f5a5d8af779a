#include "frontend/effects/edits.h"

#include <algorithm>

#include "frontend/effects/tracked_log.h"

namespace respool {
namespace {

bool is_alike(PyObject* a, PyObject* b) { return a == b || (a && b && is_value(a) && is_value(b) && same_value(a, b)); }

bool are_identical(std::span<const py::object> a, std::span<const py::object> b) {
  return std::ranges::equal(a, b, [](const py::object& x, const py::object& y) { return x.is(y); });
}

// A tuple of values may hold stand-ins, which only identity tells apart.
bool are_unedited(std::span<const py::object> a, std::span<const py::object> b) {
  return std::ranges::equal(a, b, [](const py::object& x, const py::object& y) {
    return x.is(y) || (x && y && !PyTuple_Check(x.ptr()) && is_alike(x.ptr(), y.ptr()));
  });
}

// Looking it up runs no Python.
bool is_plain_key(PyObject* key) {
  if (PyTuple_CheckExact(key)) return std::ranges::all_of(items_of(key), is_plain_key);
  const PyTypeObject* type = Py_TYPE(key);
  return is_value(key) ||
         (type->tp_hash == PyBaseObject_Type.tp_hash && type->tp_richcompare == PyBaseObject_Type.tp_richcompare);
}

bool has_plain_keys(std::span<const py::object> entries) {
  for (size_t i = 0; i < entries.size(); i += 2) {
    if (!is_plain_key(entries[i].ptr())) return false;
  }
  return true;
}

void raise_if_failed(int status) {
  if (status != 0) throw py::error_already_set();
}

// The keys that keep their order stay where they are.
void edit_entries(PyObject* dict, std::span<PyObject* const> entries) {
  const bool is_ordered = PyODict_Check(dict);
  size_t kept = 0;
  std::vector<py::object> dropped;
  for (PyObject* key : ordered_keys(dict)) {
    kept < entries.size() && is_alike(key, entries[kept]) ? void(kept += 2) : dropped.push_back(borrowed(key));
  }
  for (const py::object& key : dropped)
    raise_if_failed((is_ordered ? PyODict_DelItem : PyDict_DelItem)(dict, key.ptr()));
  for (size_t i = 0; i < entries.size(); i += 2) {
    if (i < kept && is_alike(PyDict_GetItem(dict, entries[i]), entries[i + 1])) continue;
    raise_if_failed((is_ordered ? PyODict_SetItem : PyDict_SetItem)(dict, entries[i], entries[i + 1]));
  }
}

std::vector<py::object> entries_in_order(PyObject* dict) {
  std::vector<py::object> entries;
  ska::flat_hash_map<PyObject*, PyObject*> values;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) values.emplace(key, value);
  for (PyObject* each : ordered_keys(dict)) entries.insert(entries.end(), {borrowed(each), borrowed(values[each])});
  return entries;
}

}  // namespace

PyObject* absent() {
  static PyObject* const token = PyType_GenericAlloc(&PyBaseObject_Type, 0);
  return token;
}

void make_edit(PyObject* object, Edit::Part part, PyObject* contents) {
  if (part == Edit::Part::Entries) return edit_entries(object, items_of(contents));
  if (part != Edit::Part::Slots) {
    return raise_if_failed(
        PyList_SetSlice(object, part == Edit::Part::Items ? 0 : PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, contents));
  }
  auto value = items_of(contents).begin();
  for_each_slot(object, [&](const char*, PyObject*& slot) { Py_XSETREF(slot, Py_XNewRef(unless_absent(*value++))); });
}

ObjectContents::ObjectContents(const FlatArguments& arguments) : arguments_(arguments) {
  const CollectorPause pause;
  held_.reserve(arguments.objects.size());
  for (size_t i = 0; i < arguments.objects.size(); ++i) held_.push_back(read(i));
}

ObjectContents::Held ObjectContents::read(size_t index) const {
  PyObject* object = arguments_.objects[index];
  Held held{Py_TYPE(object)};
  if (std::ranges::count(arguments_.logs, object) > 0) held.length = Py_SIZE(list_of_log(object));
  if (!arguments_.is_taken_apart(index)) return held;
  const ObjectKind kind = kind_of(object);
  Reading reading;
  if (kind == ObjectKind::Dict) held.items = entries_in_order(object);
  if (kind != ObjectKind::Dict || is_defaultdict(object)) read_part(object, kind, StatePart::Contents, {}, {}, reading);
  if (kind == ObjectKind::Tensor) reading.objects.clear();  // its dict
  const bool has_items = kind == ObjectKind::List || kind == ObjectKind::Tuple;
  std::ranges::transform(reading.objects, std::back_inserter(has_items ? held.items : held.others), borrowed);
  held.words = std::move(reading.words);
  if (!has_attributes(object, kind)) return held;
  for_each_slot(object, [&](const char*, PyObject* value) { held.slots.push_back(borrowed(or_absent(value))); });
  PyObject* dict = dict_of(object);
  if (dict && (PyDict_GET_SIZE(dict) > 0 || arguments_.index_of(dict) >= 0)) held.attributes = borrowed(dict);
  return held;
}

std::optional<std::vector<Edit>> ObjectContents::edits() const {
  using enum Edit::Part;
  const CollectorPause pause;
  std::vector<Edit> edits;
  for (size_t i = 0; i < held_.size(); ++i) {
    const Held& old = held_[i];
    const Held now = read(i);
    if (now.type != old.type || now.words != old.words || !now.attributes.is(old.attributes) ||
        !are_identical(now.others, old.others) || now.length < old.length) {
      return std::nullopt;
    }
    if (now.length > old.length) edits.push_back({i, Appended});
    if (!are_unedited(now.slots, old.slots)) edits.push_back({i, Slots});
    if (are_unedited(now.items, old.items)) continue;
    const bool is_dict = PyDict_Check(arguments_.objects[i]);
    if (is_dict && !(has_plain_keys(now.items) && has_plain_keys(old.items))) return std::nullopt;
    edits.push_back({i, is_dict ? Entries : Items});
  }
  return edits;
}

py::list ObjectContents::outcome(PyObject* result, std::span<const Edit> edits) const {
  py::list all;
  all.append(py::handle(result));
  for (const Edit& edit : edits) {
    if (edit.part == Edit::Part::Appended) {
      PyObject* log = list_of_log(arguments_.objects[edit.object]);
      all.append(owned(PyList_GetSlice(log, static_cast<Py_ssize_t>(held_[edit.object].length), PY_SSIZE_T_MAX)));
      continue;
    }
    Held now = read(edit.object);
    all.append(make_sequence(&PyList_Type, edit.part == Edit::Part::Slots ? now.slots : now.items));
  }
  return all;
}

bool ObjectContents::only_appends(const Edit& edit) const {
  PyObject* list = arguments_.objects[edit.object];
  const std::vector<py::object>& old = held_[edit.object].items;
  return edit.part == Edit::Part::Items && PyList_CheckExact(list) && Py_SIZE(list) > std::ssize(old) &&
         std::ranges::equal(old, items_of(list).first(old.size()), {},
                            [](const py::object& item) { return item.ptr(); });
}

}  // namespace respool
