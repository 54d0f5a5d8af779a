#include "frontend/script/mutable_part.h"

#include <algorithm>

namespace respool {
namespace {

using Items = std::span<const py::object>;

PyObject* address_in(const py::object& object) { return object.ptr(); }

bool is_writable(PyObject* buffer) {
  Py_buffer view;
  if (PyObject_GetBuffer(buffer, &view, PyBUF_FULL) != 0) {
    clear_error();
    return false;
  }
  PyBuffer_Release(&view);
  return true;
}

std::vector<PyObject*> items_of_deque(PyObject* deque) {
  std::vector<PyObject*> items = held_by(deque);
  if (PyType_HasFeature(native_base(Py_TYPE(deque)), Py_TPFLAGS_HEAPTYPE)) items.erase(items.begin());  // its class
  return items;
}

py::dict as_dict(Items entries) {
  py::dict dict;
  for (size_t i = 0; i < entries.size(); i += 2) dict[entries[i]] = entries[i + 1];
  return dict;
}

void undo_entries(PyObject* dict, Items before, Items after) {
  const bool is_ordered = PyODict_Check(dict);
  const py::dict found = as_dict(before);
  const py::dict left = as_dict(after);
  for (const auto& [key, value] : left) {
    if (found.contains(key) || PyDict_GetItem(dict, key.ptr()) != value.ptr()) continue;
    if ((is_ordered ? PyODict_DelItem : PyDict_DelItem)(dict, key.ptr()) != 0) clear_error();
  }
  for (const auto& [key, value] : found) {
    PyObject* now = PyDict_GetItem(dict, key.ptr());
    if (now == value.ptr() || now != PyDict_GetItem(left.ptr(), key.ptr())) continue;
    if ((is_ordered ? PyODict_SetItem : PyDict_SetItem)(dict, key.ptr(), value.ptr()) != 0) clear_error();
  }
}

// Others may since have added to the list, or changed items that the run left alone.
void undo_items(PyObject* list, Items before, Items after) {
  size_t first = 0;
  while (first < std::min(before.size(), after.size()) && before[first].is(after[first])) ++first;
  before = before.subspan(first);
  after = after.subspan(first);
  while (!before.empty() && !after.empty() && before.back().is(after.back())) {
    before = before.first(before.size() - 1);
    after = after.first(after.size() - 1);
  }
  const auto now = items_of(list);
  if (now.size() < first + after.size() ||
      !std::ranges::equal(now.subspan(first, after.size()), after, {}, {}, address_in))
    return;
  py::list found;
  for (const py::object& item : before) found.append(item);
  if (PyList_SetSlice(list, static_cast<Py_ssize_t>(first), static_cast<Py_ssize_t>(first + after.size()),
                      found.ptr()) != 0)
    clear_error();
}

void undo_members(PyObject* set, Items before, Items after) {
  py::set found;
  py::set left;
  for (const py::object& member : before) found.add(member);
  for (const py::object& member : after) left.add(member);
  for (const py::handle member : left - found) {
    if (PySet_Discard(set, member.ptr()) < 0) clear_error();
  }
  for (const py::handle member : found - left) {
    if (PySet_Add(set, member.ptr()) != 0) clear_error();
  }
}

void undo_cells(PyObject* function, Items before, Items after) {
  for (size_t i = kFirstCell; i < before.size(); ++i) {
    PyObject* cell = PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(function), i - kFirstCell);
    if (!before[i].is(after[i]) && PyCell_GET(cell) == after[i].ptr()) PyCell_Set(cell, before[i].ptr());
  }
}

void undo_slots(PyObject* object, Items before, Items after) {
  size_t i = 0;  // the object's dict comes first
  for_each_slot(object, [&](const char*, PyObject*& slot) {
    if (++i < std::min(before.size(), after.size()) && slot == after[i].ptr())
      Py_XSETREF(slot, Py_XNewRef(before[i].ptr()));
  });
}

void undo_deque(PyObject* deque, Items before, Items after) {
  py::list items;
  for (PyObject* item : items_of_deque(deque)) items.append(item);
  undo_items(items.ptr(), before, after);
  native_attribute(deque, "clear")();
  native_attribute(deque, "extend")(items);
}

// Keys that others have added stay last.
void undo_order(PyObject* dict, Items before) {
  for (auto key = before.rbegin(); key != before.rend(); ++key) {
    if (PyDict_GetItem(dict, key->ptr())) native_attribute(dict, "move_to_end")(*key, false);
  }
}

// A bytearray and an array.array can have changed their length.
void undo_bytes(PyObject* buffer, const py::bytes& before, const py::bytes& after) {
  std::string now = py::bytes(owned(PyBytes_FromObject(buffer)));
  const std::string_view found = before;
  const std::string_view left = after;
  if (found.size() != left.size() && now == left) {
    if (PySequence_DelSlice(buffer, 0, PY_SSIZE_T_MAX) != 0) return clear_error();
    native_attribute(buffer, PyByteArray_Check(buffer) ? "extend" : "frombytes")(before);
  }
  if (found.size() != left.size() || now.size() < left.size()) return;
  for (size_t i = 0; i < left.size(); ++i) {
    if (now[i] == left[i]) now[i] = found[i];
  }
  Py_buffer view;
  if (PyObject_GetBuffer(buffer, &view, PyBUF_FULL) != 0) return clear_error();
  if (PyBuffer_FromContiguous(&view, now.data(), std::ssize(now), 'C') != 0) clear_error();
  PyBuffer_Release(&view);
}

}  // namespace

std::optional<MutablePart> MutablePart::of(PyObject* object, ObjectKind kind, StatePart part,
                                           const NameFilter& filter) {
  const auto as = [&](Form form, bool can_change) {
    return can_change ? std::optional(MutablePart(object, kind, part, filter, form)) : std::nullopt;
  };
  if (part == StatePart::Entries) return as(Form::Entries, filter.mode != NameFilter::Mode::Oldest);
  if (part == StatePart::Attributes) return as(Form::Slots, has_slots(object));
  if (part != StatePart::Contents) return as(Form::Order, part == StatePart::Order);
  switch (kind) {
    case ObjectKind::ThreadLocal:
      return of(dict_of_thread_local(object).ptr(), ObjectKind::Dict, StatePart::Entries, {});
    case ObjectKind::Function:
      return as(Form::Cells, PyFunction_GET_CLOSURE(object) != nullptr);
    case ObjectKind::Set:
      return as(Form::Set, PySet_Check(object));
    case ObjectKind::Holder:
      return as(Form::Deque, is_deque(object));
    case ObjectKind::Bytes:
      return as(Form::Buffer, is_writable(object));
    default:
      return as(Form::List, kind == ObjectKind::List);
  }
}

std::optional<MutablePart::Contents> MutablePart::read_if_changed(const Contents& known, Reading& scratch) const {
  if (form_ == Form::Buffer) {
    const py::bytes now = owned(PyBytes_FromObject(object_.ptr()));
    return !known.empty() && now.equal(known[0]) ? std::nullopt : std::optional(Contents{now});
  }
  if (form_ == Form::Deque) {
    scratch.objects = items_of_deque(object_.ptr());
  } else {
    read_part(object_.ptr(), kind_, part_, filter_, {}, scratch);
  }
  if (std::ranges::equal(known, scratch.objects, {}, address_in)) return std::nullopt;
  Contents now(scratch.objects.size());
  std::ranges::transform(scratch.objects, now.begin(), borrowed);
  return now;
}

PyObject* MutablePart::find(std::string_view name, const Contents& contents) const {
  size_t found = contents.size();
  if (form_ == Form::Entries) {
    for (size_t i = 0; i < contents.size(); i += 2) {
      if (text_of(contents[i].ptr()) == name) found = i + 1;
    }
  } else if (form_ == Form::Slots) {
    size_t i = 0;
    for_each_slot(object_.ptr(), [&](const char* slot, PyObject*) {
      ++i;  // the object's dict comes first
      if (slot == name) found = i;
    });
  } else if (form_ == Form::Cells) {
    auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(object_.ptr()));
    const py::object cells = owned(PyCode_GetFreevars(code));
    const auto names = items_of(cells.ptr());
    found = kFirstCell + (std::ranges::find(names, name, text_of) - names.begin());
  }
  return found < contents.size() ? contents[found].ptr() : nullptr;
}

void MutablePart::undo(const Contents& before, const Contents& after) const {
  PyObject* object = object_.ptr();
  switch (form_) {
    case Form::Entries:
      return undo_entries(object, before, after);
    case Form::Slots:
      return undo_slots(object, before, after);
    case Form::Cells:
      return undo_cells(object, before, after);
    case Form::List:
      return undo_items(object, before, after);
    case Form::Set:
      return undo_members(object, before, after);
    case Form::Deque:
      return undo_deque(object, before, after);
    case Form::Order:
      return undo_order(object, before);
    case Form::Buffer:
      return undo_bytes(object, before[0], after[0]);
  }
}

}  // namespace respool
