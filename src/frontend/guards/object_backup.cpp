#include "frontend/guards/object_backup.h"

#include <algorithm>
#include <span>

namespace respool {
namespace {

using IsOurs = c10::function_ref<bool(PyObject*, PyObject*)>;
using Contents = std::span<const py::object>;

void restore_entries(PyObject* dict, Contents before, Contents now, IsOurs is_ours) {
  const bool is_ordered = PyODict_Check(dict);
  const py::dict old;
  for (size_t i = 0; i < before.size(); i += 2) old[before[i]] = before[i + 1];
  for (size_t i = 0; i < now.size(); i += 2) {
    if (old.contains(now[i]) || !is_ours(now[i].ptr(), now[i + 1].ptr())) continue;
    if ((is_ordered ? PyODict_DelItem : PyDict_DelItem)(dict, now[i].ptr()) != 0) clear_error();
  }
  for (const auto& [key, value] : old) {
    PyObject* current = PyDict_GetItem(dict, key.ptr());
    if (current == value.ptr() || !is_ours(key.ptr(), current)) continue;
    if ((is_ordered ? PyODict_SetItem : PyDict_SetItem)(dict, key.ptr(), value.ptr()) != 0) clear_error();
  }
}

void restore_items(PyObject* container, Contents before, Contents now, IsOurs is_ours) {
  const auto is_our_item = [&](const py::object& item) { return is_ours(nullptr, item.ptr()); };
  if (!is_ours(nullptr, nullptr) && std::ranges::none_of(now, is_our_item)) return;
  const bool is_list = PyList_Check(container);
  if ((is_list ? PyList_SetSlice(container, 0, PY_SSIZE_T_MAX, nullptr) : PySet_Clear(container)) != 0) clear_error();
  for (const py::object& item : before) {
    if ((is_list ? PyList_Append : PySet_Add)(container, item.ptr()) != 0) clear_error();
  }
}

void restore_cells(PyObject* function, Contents before, Contents now, IsOurs is_ours) {
  const py::tuple names = py::handle(PyFunction_GET_CODE(function)).attr("co_freevars");
  for (size_t i = kFirstCell; i < std::min({before.size(), now.size(), kFirstCell + names.size()}); ++i) {
    if (now[i].is(before[i]) || !is_ours(names[i - kFirstCell].ptr(), now[i].ptr())) continue;
    PyCell_Set(PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(function), i - kFirstCell), before[i].ptr());
  }
}

void restore_slots(PyObject* object, Contents before, IsOurs is_ours) {
  size_t i = 0;  // the object's dict comes first
  for_each_slot(object, [&](const char* name, PyObject*& slot) {
    if (++i >= before.size() || slot == before[i].ptr() || !is_ours(py::str(name).ptr(), slot)) return;
    Py_XSETREF(slot, Py_XNewRef(before[i].ptr()));
  });
}

}  // namespace

ObjectBackup::ObjectBackup(const Snapshot& state, const FlatArguments& arguments) {
  const CollectorPause pause;
  state.for_each_part([&](PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter) {
    add(object, kind, part, filter);
  });
  for (PyObject* object : arguments.objects) {
    const ObjectKind kind = kind_of(object);
    add(object, kind, kind == ObjectKind::Dict ? StatePart::Entries : StatePart::Contents, {});
    if (!has_attributes(object, kind)) continue;
    add(object, kind, StatePart::Attributes, {});
    if (PyObject* attributes = dict_of(object)) add(attributes, ObjectKind::Dict, StatePart::Entries, {});
  }
}

void ObjectBackup::add(PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter) {
  using enum ObjectKind;
  if (kind == ThreadLocal && part == StatePart::Contents) {
    return add(dict_of_thread_local(object).ptr(), Dict, StatePart::Entries, {});
  }
  const bool has_items = kind == List || (kind == Set && PySet_Check(object)) || kind == Function;
  const bool can_change = (part == StatePart::Entries && filter.mode != NameFilter::Mode::Oldest) ||
                          (part == StatePart::Contents && has_items) ||
                          (part == StatePart::Attributes && has_slots(object));
  if (!can_change) return;
  read_part(object, kind, part, filter, {}, reading_);
  saved_.push_back(
      {borrowed(object), kind, part, filter, contents_.size(), contents_.size() + reading_.objects.size()});
  for (PyObject* item : reading_.objects) contents_.push_back(borrowed(item));
}

void ObjectBackup::restore(IsOurs is_ours) const {
  Reading reading;
  for (const Saved& saved : saved_) {
    PyObject* object = saved.object.ptr();
    read_part(object, saved.kind, saved.part, saved.filter, {}, reading);
    const Contents before(contents_.data() + saved.begin, saved.end - saved.begin);
    if (std::ranges::equal(before, reading.objects, {}, [](const py::object& item) { return item.ptr(); })) continue;
    std::vector<py::object> now(reading.objects.size());
    std::ranges::transform(reading.objects, now.begin(), borrowed);
    if (saved.part == StatePart::Entries) {
      restore_entries(object, before, now, is_ours);
    } else if (saved.part == StatePart::Attributes) {
      restore_slots(object, before, is_ours);
    } else {
      (saved.kind == ObjectKind::Function ? restore_cells : restore_items)(object, before, now, is_ours);
    }
  }
  PyType_ClearCache();  // some of those dicts may be classes'
}

}  // namespace respool
