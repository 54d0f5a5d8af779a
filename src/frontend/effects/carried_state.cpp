#include "frontend/effects/carried_state.h"

#include <algorithm>

#include "base/add_once.h"

namespace respool {
namespace {

constexpr size_t kMaxLists = 1024;

// Nothing once the owner is gone.
std::optional<StateSlot> slot_of(const StatePlace& place) {
  using enum StatePlace::Kind;
  if (place.kind == Global) return StateSlot{place.owner, place.key};
  PyObject* owner = referent_of(place.owner.ptr());
  if (owner == Py_None || Py_REFCNT(owner) == 0) return std::nullopt;
  if (place.kind == Cell) {
    return StateSlot{borrowed(PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(owner), place.key.cast<Py_ssize_t>())), {}};
  }
  PyObject* dict = dict_of(owner);
  if (dict && place.kind == Buffer) dict = PyDict_GetItemString(dict, "_buffers");
  return dict && PyDict_CheckExact(dict) ? std::optional(StateSlot{borrowed(dict), place.key, place.kind == Buffer})
                                         : std::nullopt;
}

template <typename Item>
void remember(std::vector<Item>& recent, std::type_identity_t<Item> item) {
  if (recent.size() == kMaxLists) recent.erase(recent.begin());
  recent.push_back(item);
}

}  // namespace

void CarriedSlots::add(StateSlot slot, std::string path) {
  slots_.push_back(std::move(slot));
  paths_.push_back(std::move(path));
}

py::list CarriedSlots::read() const {
  py::list values;
  for (const StateSlot& slot : slots_) values.append(py::handle(or_absent(slot.get())));
  return values;
}

void CarriedSlots::write(PyObject* values) const {
  for (size_t i = 0; i < slots_.size(); ++i) slots_[i].set(unless_absent(items_of(values)[i]));
}

CarriedSlots::Order CarriedSlots::order() const {
  Order order(slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!slots_[i].key) continue;
    std::ranges::transform(ordered_keys(slots_[i].holder.ptr()), std::back_inserter(order[i]), borrowed);
  }
  return order;
}

bool CarriedSlots::has_kept(const Order& before) const {
  const Order now = order();
  const auto is_same = [](const py::object& a, const py::object& b) {
    return a.is(b) || (PyUnicode_CheckExact(a.ptr()) && same_value(a.ptr(), b.ptr()));
  };
  for (size_t i = 0; i < slots_.size(); ++i) {
    std::vector<py::object> expected = before[i];
    for (const StateSlot& slot : slots_) {
      if (!slot.key || !slot.holder.is(slots_[i].holder)) continue;
      const auto found = std::ranges::find_if(expected, [&](const py::object& key) { return is_same(key, slot.key); });
      if (found == expected.end()) {
        if (slot.get()) expected.push_back(slot.key);
      } else if (!slot.get()) {
        expected.erase(found);
      }
    }
    if (!std::ranges::equal(expected, now[i], is_same)) return false;
  }
  return true;
}

CarriedSlots CarriedState::slots() {
  CarriedSlots found;
  std::erase_if(places_, [&](const StatePlace& place) {
    std::optional<StateSlot> slot = slot_of(place);
    slot ? found.add(std::move(*slot), place.path) : void(passing_.add(place.key));
    return !slot;
  });
  return found;
}

bool CarriedState::learn_places(Snapshot& state, Change change) {
  const size_t most = change == Change::ByCall ? kMaxPlaces : kMaxPlacesBetweenCalls;
  std::vector<StateSlot> known = slots().slots();
  std::optional<std::vector<StatePlace>> changed =
      lessons_ < kMaxLessons ? state.changed_places(passing_) : std::nullopt;
  if (!changed || changed->size() > most || places_.size() + changed->size() > kMaxPlaces) return false;
  for (StatePlace& place : *changed) {
    if (place.kind != StatePlace::Kind::Global) place.owner = owned(PyWeakref_NewRef(place.owner.ptr(), nullptr));
    // Each new text would need a script of its own.
    const std::optional<StateSlot> slot = slot_of(place);
    if (change == Change::ByCall && slot && slot->get() && PyUnicode_Check(slot->get())) return false;
  }
  const size_t before = known.size();
  for (StatePlace& place : *changed) {
    const std::optional<StateSlot> slot = slot_of(place);
    if (!slot || std::ranges::count(known, *slot) > 0) continue;
    known.push_back(*slot);
    places_.push_back(std::move(place));
  }
  lessons_ += known.size() > before;
  return known.size() > before;
}

std::vector<const void*> CarriedState::logs(std::span<PyObject* const> given) const {
  std::vector<const void*> all = logs_;
  for (const size_t position : log_positions_) {
    if (position < given.size()) all.push_back(given[position]);
  }
  return all;
}

// A list that is new in each call often has the address of the last one, but not its length.
bool CarriedState::learn_logs(const ObjectContents& before, std::span<const Edit> edits,
                              std::span<PyObject* const> given) {
  bool has_learnt = false;
  for (const Edit& edit : edits) {
    PyObject* list = before.arguments().objects[edit.object];
    if (!before.only_appends(edit) || std::ranges::count(read_lists_, list) > 0) continue;
    const auto has_grown = [&](const auto& seen) {
      return seen.first == list && seen.second <= std::ssize(before.held_by_object(edit.object).items);
    };
    const bool is_log = std::ranges::any_of(appended_, has_grown);
    remember(appended_, {list, Py_SIZE(list)});
    if (!is_log || std::ranges::count(logs_, list) > 0) continue;
    remember(logs_, list);
    const auto position = static_cast<size_t>(std::ranges::find(given, list) - given.begin());
    if (position < given.size()) add_once(log_positions_, position);
    has_learnt = true;
  }
  return has_learnt;
}

void CarriedState::forget_logs(std::span<PyObject* const> lists) {
  if (!lists.empty()) log_positions_.clear();
  for (PyObject* list : lists) {
    std::erase(logs_, list);
    remember(read_lists_, list);
  }
}

bool CarriedState::drop_covered(const FlatArguments& arguments) {
  return std::erase_if(places_, [&](const StatePlace& place) {
           const std::optional<StateSlot> slot = slot_of(place);
           return slot && arguments.index_of(slot->holder.ptr()) >= 0;
         }) > 0;
}

void CarriedState::give_up() {
  lessons_ = kMaxLessons;
  const auto dropped = std::exchange(places_, {});  // freeing them can run Python
}

int CarriedState::traverse(visitproc visit, void* arg) const {
  for (const StatePlace& place : places_) Py_VISIT(place.owner.ptr());
  return 0;
}

}  // namespace respool
