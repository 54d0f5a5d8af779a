#include <algorithm>

#include "base/names.h"
#include "base/scoped.h"
#include "frontend/guards/snapshot.h"

namespace respool {

// Goes through a snapshot that no longer holds, and so reads only the objects that the state still leads to.
class Snapshot::PlaceFinder {
 public:
  PlaceFinder(Snapshot& state, const py::set& passing) : state_(state), nodes_(state.nodes_), passing_(passing) {}

  std::optional<std::vector<StatePlace>> find() {
    std::vector<bool> is_there(nodes_.size());
    std::unordered_map<int32_t, std::vector<PyObject*>> changed;  // nodes, and what they hold now
    for (int32_t i = 0; i < std::ssize(nodes_); ++i) {
      const Node& node = nodes_[i];
      const auto holder = changed.find(node.holder);
      is_there[i] =
          node.holder < 0 ||
          (is_there[node.holder] && (holder == changed.end() || std::ranges::count(holder->second, node.object) > 0));
      if (!is_there[i] || state_.matches(i)) continue;
      const std::vector<PyObject*>& now = changed[i] = state_.reading_.objects;
      if (!add_change(i, now)) return std::nullopt;
    }
    return std::move(places_);
  }

 private:
  static bool has_cells(const Node& node) {
    return node.kind == ObjectKind::Function && node.part == StatePart::Contents;
  }

  std::span<PyObject* const> objects_of(const Node& node) const {
    return {state_.objects_.data() + node.objects_begin, node.objects_end - node.objects_begin};
  }

  // Numbers that have only changed their values are left to `changed_numbers`.
  bool agrees(const Node& node, size_t at, PyObject* now) const {
    PyObject* old = objects_of(node)[at];
    if (old == now || !now || !state_.values_[node.objects_begin + at]) return old == now;
    return same_value(old, now) || (!has_cells(node) && is_number(old) && is_number(now));
  }

  // A place without its key, if the node is of a dict whose entries are variables or attributes.
  std::optional<StatePlace> owner_of(int32_t index) const {
    using enum StatePlace::Kind;
    const Node& node = nodes_[index];
    if (node.part != StatePart::Entries || Py_TYPE(node.object) != &PyDict_Type) return std::nullopt;
    if (node.holder < 0) {
      const bool is_globals = PyDict_GetItemString(node.object, "__builtins__") != nullptr;
      return is_globals ? std::optional(StatePlace{Global, borrowed(node.object)}) : std::nullopt;
    }
    const Node& above = nodes_[node.holder];
    if (above.part == StatePart::Entries) {
      const std::optional<StatePlace> module = owner_of(node.holder);
      const bool are_buffers = module && is_module_type(Py_TYPE(module->owner.ptr())) &&
                               PyDict_GetItemString(above.object, "_buffers") == node.object;
      return are_buffers ? std::optional(StatePlace{Buffer, module->owner}) : std::nullopt;
    }
    const bool is_owner = !PyType_Check(above.object) && dict_of(above.object) == node.object &&
                          PyType_SUPPORTS_WEAKREFS(Py_TYPE(above.object));
    return is_owner ? std::optional(StatePlace{Attribute, borrowed(above.object)}) : std::nullopt;
  }

  bool add_entry(int32_t index, StatePlace place, PyObject* key) {
    const std::string_view name = text_of(key);
    const bool is_of_module = is_module_type(Py_TYPE(place.owner.ptr()));
    if (!PyUnicode_CheckExact(key) || name.starts_with("__")) return false;
    if (is_of_module && (is_one_of(name, {"_parameters", "_modules", "_buffers"}) || name.ends_with("_hooks")))
      return false;
    if (!is_of_module && has_name(passing_, key) && add_above(index)) return true;
    py::object unused;
    const bool has_path = place.kind != StatePlace::Kind::Global;
    place.path = (has_path ? state_.path_of(index, &unused) + "." : "") + std::string(name);
    place.key = borrowed(key);
    places_.push_back(std::move(place));
    return true;
  }

  bool add_cell(const Node& function, size_t at) {
    if (at < kFirstCell) return false;
    const py::int_ index(at - kFirstCell);
    const py::object name = py::handle(PyFunction_GET_CODE(function.object)).attr("co_freevars")[index];
    places_.push_back({StatePlace::Kind::Cell, borrowed(function.object), index, std::string(text_of(name.ptr()))});
    return true;
  }

  bool add_above(int32_t index) {
    const Node& node = nodes_[index];
    const bool is_data = node.kind == ObjectKind::Tuple || node.kind == ObjectKind::List ||
                         node.kind == ObjectKind::Dict || is_exactly_tensor(node.object) ||
                         (node.kind == ObjectKind::Plain && !is_module_type(Py_TYPE(node.object)));
    if (!is_data || node.holder < 0) return false;
    const Node& above = nodes_[node.holder];
    const std::span<PyObject* const> held = objects_of(above);
    const auto at = static_cast<size_t>(std::ranges::find(held, node.object) - held.begin());
    if (at == held.size()) return false;
    if (has_cells(above)) return add_cell(above, at);
    std::optional<StatePlace> owner = owner_of(node.holder);
    if (!owner) return add_above(node.holder);
    return at % 2 == 1 && state_.values_[above.objects_begin + at - 1] &&
           add_entry(node.holder, std::move(*owner), held[at - 1]);
  }

  bool add_entries(int32_t index, const StatePlace& owner, std::span<PyObject* const> now) {
    const Node& node = nodes_[index];
    const py::dict old;  // the place of each value, by its key
    for (size_t at = 0; at < objects_of(node).size(); at += 2) {
      if (!state_.values_[node.objects_begin + at]) return false;
      old[objects_of(node)[at]] = at + 1;
    }
    for (size_t at = 0; at < now.size(); at += 2) {
      if (!is_value(now[at])) return false;
      const py::object known = old.attr("pop")(py::handle(now[at]), py::none());
      if (!known.is_none() && agrees(node, known.cast<size_t>(), now[at + 1])) continue;
      if (!add_entry(index, owner, now[at])) return false;
    }
    return std::all_of(old.begin(), old.end(),
                       [&](const auto& entry) { return add_entry(index, owner, entry.first.ptr()); });
  }

  bool add_change(int32_t index, std::span<PyObject* const> now) {
    const Node& node = nodes_[index];
    if (Py_TYPE(node.object) != node.type) return add_above(index);  // another object has its address
    if (const std::optional<StatePlace> owner = owner_of(index)) return add_entries(index, *owner, now);
    if (!has_cells(node)) return add_above(index);
    if (now.size() != objects_of(node).size()) return false;
    for (size_t at = 0; at < now.size(); ++at) {
      if (!agrees(node, at, now[at]) && !add_cell(node, at)) return false;
    }
    return true;
  }

  Snapshot& state_;
  const std::vector<Node>& nodes_;
  const py::set& passing_;
  std::vector<StatePlace> places_;
};

std::optional<std::vector<StatePlace>> Snapshot::changed_places(const py::set& passing) {
  if (!std::ranges::all_of(answers_, &Answer::holds)) return std::nullopt;
  for (PyObject* local : thread_locals_) dict_of_thread_local(local);
  const CollectorPause pause;
  const Scoped skip(on_other_number_, [](uint32_t, size_t, PyObject* now) { return is_number(now); });
  return PlaceFinder(*this, passing).find();
}

}  // namespace respool
