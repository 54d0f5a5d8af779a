#include "frontend/script/store_log.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/scoped.h"
#include "frontend/guards/dict_watcher.h"

namespace respool {

StoreLog::StoreLog(const Snapshot& state, const FlatArguments& arguments) {
  const CollectorPause pause;
  state.for_each_part([&](PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter) {
    add(object, kind, part, filter);
  });
  for (PyObject* object : arguments.objects) {
    const ObjectKind kind = kind_of(object);
    add(object, kind, kind == ObjectKind::Dict ? StatePart::Entries : StatePart::Contents, {});
    if (PyODict_Check(object)) add(object, kind, StatePart::Order, {});
    if (!has_attributes(object, kind)) continue;
    add(object, kind, StatePart::Attributes, {});
    if (PyObject* attributes = dict_of(object)) add(attributes, ObjectKind::Dict, StatePart::Entries, {});
  }
  log_position_ = dict_log::end();
}

void StoreLog::add(PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter) {
  std::optional<MutablePart> state = MutablePart::of(object, kind, part, filter);
  if (!state) return;
  PyObject* dict = state->dict();
  if (dict && dict_log::watch(dict)) {
    watched_.emplace(dict, parts_.size());
  } else {
    (state->has_names() ? with_names_ : with_items_).push_back(parts_.size());
  }
  Contents seen = state->read_if_changed({}, scratch_).value_or(Contents());
  const uint64_t* version = dict ? dict_log::version_of(dict) : nullptr;
  parts_.push_back({std::move(*state), std::move(seen), version, version ? *version : 0});
}

void StoreLog::open(Window window) noexcept {
  if (window == window_ || is_looking_) return;
  const Scoped looking(is_looking_, true);
  const auto reaches_items = [](const Window& each) {
    return each && (each->items || each->buffers || each->anything);
  };
  try {
    const CollectorPause pause;
    look_at_names();
    if (reaches_items(window_) || reaches_items(window)) {
      for (const size_t index : with_items_) look_at(index);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): only a lack of memory comes here
  }
  window_ = std::move(window);
}

void StoreLog::look_at_names() {
  for (const size_t index : with_names_) {
    Part& part = parts_[index];
    if (!part.version || std::exchange(part.seen_version, *part.version) != *part.version) look_at(index);
  }
  std::map<size_t, bool> changed;  // whether by this thread
  const auto note = [&](const dict_log::Change& change) {
    const auto [begin, end] = watched_.equal_range(change.dict);
    for (auto entry = begin; entry != end; ++entry) changed[entry->second] |= change.thread == PyThreadState_Get();
  };
  if (!dict_log::read(std::exchange(log_position_, dict_log::end()), note)) {
    for (const auto& [dict, index] : watched_) changed[index] = true;
  }
  for (const auto& [index, is_by_this_thread] : changed) look_at(index, is_by_this_thread);
}

void StoreLog::look_at(size_t index, bool may_be_own) {
  Part& part = parts_[index];
  std::optional<Contents> now = part.state.read_if_changed(part.seen, scratch_);
  if (!now) return;
  changes_.push_back({index, may_be_own && fits_window(part, *now), part.seen, *now});
  part.seen = std::move(*now);
}

bool StoreLog::fits_window(const Part& part, const Contents& now) const {
  if (!window_ || window_->anything) return window_ != nullptr;
  if (!part.state.has_names()) return window_->items || (window_->buffers && part.state.is_buffer());
  if (part.state.dict() && window_->entries) return true;
  return std::ranges::any_of(window_->names, [&](const py::object& name) {
    return part.state.find(text_of(name.ptr()), part.seen) != part.state.find(text_of(name.ptr()), now);
  });
}

// Own changes in a row to one part are undone as one, so that an entry which they have put back is left alone. Parts
// go in the order of adding, which has a dict's entries before their order.
void StoreLog::undo(bool has_come_to_end) {
  open(nullptr);
  std::set<size_t> shared;  // the parts that others have changed
  for (const Change& change : changes_) {
    if (!change.is_own) shared.insert(change.part);
  }
  for (Change& change : changes_) change.is_own &= !has_come_to_end || shared.contains(change.part);
  std::ranges::reverse(changes_);
  std::ranges::stable_sort(changes_, {}, &Change::part);
  for (auto last = changes_.begin(); last != changes_.end();) {
    const auto next = std::find_if(last, changes_.end(), [&](const Change& each) {
      return each.part != last->part || each.is_own != last->is_own;
    });
    if (last->is_own) parts_[last->part].state.undo(std::prev(next)->before, last->after);
    last = next;
  }
  if (std::ranges::any_of(changes_, &Change::is_own)) PyType_ClearCache();  // some of those dicts may be classes'
}

}  // namespace respool
