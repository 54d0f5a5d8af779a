#include "frontend/script/store_log.h"

#include <algorithm>
#include <span>

#include "base/scoped.h"
#include "frontend/guards/dict_watcher.h"

namespace respool {
namespace {

using Items = std::span<const py::object>;

PyObject* address_in(const py::object& object) { return object.ptr(); }

py::dict as_dict(Items entries) {
  py::dict dict;
  for (size_t i = 0; i < entries.size(); i += 2) dict[entries[i]] = entries[i + 1];
  return dict;
}

// In a reading of an object's entries, slots or cells. Null if there is none.
PyObject* value_named(std::string_view name, PyObject* object, StatePart part, Items read) {
  size_t found = read.size();
  if (part == StatePart::Entries) {
    for (size_t i = 0; i < read.size(); i += 2) {
      if (PyUnicode_Check(read[i].ptr()) && text_of(read[i].ptr()) == name) found = i + 1;
    }
  } else if (part == StatePart::Attributes) {
    size_t i = 0;
    for_each_slot(object, [&](const char* slot, PyObject*) {
      ++i;  // the object's dict comes first
      if (slot == name) found = i;
    });
  } else {
    const py::object cells = owned(PyCode_GetFreevars(reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(object))));
    const auto names = items_of(cells.ptr());
    found = kFirstCell + (std::ranges::find(names, name, text_of) - names.begin());
  }
  return found < read.size() ? read[found].ptr() : nullptr;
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

}  // namespace

StoreLog::StoreLog(const Snapshot& state, const FlatArguments& arguments) {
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
  log_position_ = dict_log::end();
}

void StoreLog::add(PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter) {
  using enum ObjectKind;
  if (kind == ThreadLocal && part == StatePart::Contents) {
    return add(dict_of_thread_local(object).ptr(), Dict, StatePart::Entries, {});
  }
  const bool has_items =
      kind == List || (kind == Set && PySet_Check(object)) || (kind == Function && PyFunction_GET_CLOSURE(object));
  const bool can_change = (part == StatePart::Entries && filter.mode != NameFilter::Mode::Oldest) ||
                          (part == StatePart::Contents && has_items) ||
                          (part == StatePart::Attributes && has_slots(object));
  if (!can_change) return;
  if (part == StatePart::Entries && dict_log::watch(object)) {
    watched_.emplace(object, parts_.size());
  } else {
    unwatched_.push_back(parts_.size());
  }
  read_part(object, kind, part, filter, {}, reading_);
  Contents seen(reading_.objects.size());
  std::ranges::transform(reading_.objects, seen.begin(), borrowed);
  const uint64_t* version = part == StatePart::Entries ? dict_log::version_of(object) : nullptr;
  parts_.push_back({borrowed(object), kind, part, filter, std::move(seen), version, version ? *version : 0});
}

void StoreLog::open(Window window) noexcept {
  if (window == window_ || is_looking_) return;
  const Scoped looking(is_looking_, true);
  try {
    look_for_changes();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): only a lack of memory comes here
  }
  window_ = std::move(window);
}

void StoreLog::look_for_changes() {
  const CollectorPause pause;
  for (const size_t index : unwatched_) {
    Part& part = parts_[index];
    if (!part.version || std::exchange(part.seen_version, *part.version) != *part.version) look_at(index);
  }
  const bool is_complete = dict_log::read(std::exchange(log_position_, dict_log::end()), [&](PyObject* dict, bool) {
    const auto [begin, end] = watched_.equal_range(dict);
    for (auto entry = begin; entry != end; ++entry) look_at(entry->second);
  });
  if (is_complete) return;
  for (const auto& [dict, index] : watched_) look_at(index);
}

void StoreLog::look_at(size_t index) {
  Part& part = parts_[index];
  read_part(part.object.ptr(), part.kind, part.part, part.filter, {}, reading_);
  if (std::ranges::equal(part.seen, reading_.objects, {}, address_in)) return;
  Contents now(reading_.objects.size());
  std::ranges::transform(reading_.objects, now.begin(), borrowed);
  changes_.push_back({index, fits_window(part, now), part.seen, now});
  part.seen = std::move(now);
}

bool StoreLog::fits_window(const Part& part, const Contents& now) const {
  if (!window_ || window_->anything) return window_ != nullptr;
  if (part.part == StatePart::Contents && part.kind != ObjectKind::Function) return window_->items;
  return std::ranges::any_of(window_->names, [&](const py::object& name) {
    const auto value_in = [&](Items read) {
      return value_named(text_of(name.ptr()), part.object.ptr(), part.part, read);
    };
    return value_in(part.seen) != value_in(now);
  });
}

// Own changes in a row to one part are undone as one, so that an entry which they have put back is left alone.
void StoreLog::undo() {
  open(nullptr);
  std::ranges::stable_sort(changes_, {}, &Change::part);
  const auto is_like = [](const Change& a, const Change& b) { return a.part == b.part && a.is_own == b.is_own; };
  bool has_undone = false;
  for (auto last = changes_.rbegin(); last != changes_.rend();) {
    const auto next = std::find_if_not(last, changes_.rend(), [&](const Change& each) { return is_like(each, *last); });
    if (last->is_own) undo(parts_[last->part], std::prev(next)->before, last->after);
    has_undone |= last->is_own;
    last = next;
  }
  if (has_undone) PyType_ClearCache();  // some of those dicts may be classes'
}

void StoreLog::undo(const Part& part, const Contents& before, const Contents& after) {
  PyObject* object = part.object.ptr();
  if (part.part == StatePart::Entries) return undo_entries(object, before, after);
  if (part.part == StatePart::Attributes) return undo_slots(object, before, after);
  if (part.kind == ObjectKind::Function) return undo_cells(object, before, after);
  (part.kind == ObjectKind::List ? undo_items : undo_members)(object, before, after);
}

}  // namespace respool
