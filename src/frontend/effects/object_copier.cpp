#include "frontend/effects/object_copier.h"

#include <algorithm>

#include "frontend/effects/tracked_log.h"

namespace respool {
namespace {

void set_dict_of_new(PyObject* object, PyObject* dict) {
#if PY_VERSION_HEX >> 16 == 0x030d
  // Python 3.13 would go on looking for attributes among the object's inline values.
  if (PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_MANAGED_DICT)) PyObject_ClearManagedDict(object);
#endif
  if (PyObject_GenericSetDict(object, dict, nullptr) != 0) throw py::error_already_set();
}

}  // namespace

py::object ObjectCopier::copy(PyObject* object) {
  if (is_number(object)) return replace_number_(object);
  const FlatArguments& arguments = before_.arguments();
  const int index = arguments.index_of(object);
  if (index < 0) {
    if (!PyTuple_Check(object) || !is_value(object)) return borrowed(object);
    std::vector<py::object> items;
    std::ranges::transform(items_of(object), std::back_inserter(items), borrowed);
    return copy_sequence(Py_TYPE(object), items);
  }
  if (copies_[index]) return copies_[index];
  const ObjectKind kind = kind_of(object);
  if (arguments.is_fixed(index) || !can_be_copied(object, kind) || must_stay_(object)) return borrowed(object);
  if (std::ranges::count(arguments.logs, object) > 0) return copies_[index] = make_tracked_log(object);
  return copy_object(index, kind);
}

py::object ObjectCopier::copy_sequence(PyTypeObject* type, std::span<const py::object> items) {
  std::vector<py::object> copies;
  for (const py::object& item : items) copies.push_back(copy(item.ptr()));
  return make_sequence(type, copies);
}

py::object ObjectCopier::copy_object(size_t index, ObjectKind kind) {
  const ObjectContents::Held& held = before_.held_by_object(index);
  py::tuple given;
  if (kind == ObjectKind::Tuple) given = py::make_tuple(copy_sequence(&PyTuple_Type, held.items));
  if (copies_[index]) return copies_[index];  // one of its items leads back to it
  py::object made = copies_[index] = owned(native_base(held.type)->tp_new(held.type, given.ptr(), nullptr));

  if (kind == ObjectKind::List) make_edit(made.ptr(), Edit::Part::Items, copy_sequence(&PyList_Type, held.items).ptr());
  if (kind == ObjectKind::Dict) {
    const py::list entries;
    for (size_t i = 0; i < held.items.size(); ++i) {
      PyList_Append(entries.ptr(), (i % 2 == 0 ? held.items[i] : copy(held.items[i].ptr())).ptr());
    }
    make_edit(made.ptr(), Edit::Part::Entries, entries.ptr());
    if (is_defaultdict(made.ptr()) &&
        PyObject_GenericSetAttr(made.ptr(), py::str("default_factory").ptr(), held.others[0].ptr()) != 0) {
      throw py::error_already_set();
    }
  }
  if (held.attributes) set_dict_of_new(made.ptr(), copy(held.attributes.ptr()).ptr());
  if (!held.slots.empty()) make_edit(made.ptr(), Edit::Part::Slots, copy_sequence(&PyList_Type, held.slots).ptr());
  return made;
}

}  // namespace respool
