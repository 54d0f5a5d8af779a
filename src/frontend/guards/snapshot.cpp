#include "frontend/guards/snapshot.h"

#include <algorithm>
#include <charconv>

#include "base/add_once.h"
#include "base/scoped.h"
#include "frontend/guards/dict_watcher.h"
#include "frontend/trace/builtin_rules.h"

namespace respool {

bool Snapshot::matches(uint32_t index) {
  Node& node = nodes_[index];
  failed_ = index;
  reading_.objects.clear();
  // While any thread records, sys.modules has another class. A class can take the address of one with another layout.
  if (Py_TYPE(node.object) != node.type && node.object != PyImport_GetModuleDict()) return false;
  if ((Py_TYPE(node.object)->tp_flags & Py_TPFLAGS_HEAPTYPE) && kind_of(node.object) != node.kind) return false;
  const uint64_t* version = node.part == StatePart::Entries ? dict_log::version_of(node.object) : nullptr;
  if (version && *version == node.version) return true;

  read_part(node.object, node.kind, node.part, filters_[node.filter], extras_, reading_);
  if (filters_[node.filter].mode == NameFilter::Mode::Oldest &&
      reading_.objects.size() > node.objects_end - node.objects_begin) {
    reading_.objects.resize(node.objects_end - node.objects_begin);
  }
  if (reading_.objects.size() != node.objects_end - node.objects_begin ||
      !std::equal(reading_.words.begin(), reading_.words.end(), words_.data() + node.words_begin,
                  words_.data() + node.words_end)) {
    return false;
  }
  bool is_as_before = true;
  for (size_t i = 0, at = node.objects_begin; at < node.objects_end; ++i, ++at) {
    PyObject* now = reading_.objects[i];
    if (now == objects_[at]) continue;
    if (!values_[at]) return false;
    if (!same_value(objects_[at], now) && !(varying_.contains(at) && is_number(now))) {
      if (!on_other_number_ || !is_number_slot(node, at) || !on_other_number_(index, at, now)) return false;
      is_as_before = false;
      continue;
    }
    // Probes go by address, so the equal value that is there now must be the one that is kept alive.
    values_[at] = borrowed(objects_[at] = now);
  }
  if (version && is_as_before) node.version = *version;
  return true;
}

// A store to the dict of a class would have to tell the class.
bool Snapshot::is_number_slot(const Node& node, size_t at) const {
  return node.part == StatePart::Entries && (at - node.objects_begin) % 2 == 1 && values_[at] && values_[at - 1] &&
         is_number(objects_[at]) && (node.holder < 0 || nodes_[node.holder].kind != ObjectKind::Class);
}

std::optional<std::vector<NumberSlot>> Snapshot::changed_numbers(bool (*counts)(PyObject*)) {
  if (!std::ranges::all_of(answers_, &Answer::holds)) return std::nullopt;
  for (PyObject* local : thread_locals_) dict_of_thread_local(local);
  std::vector<std::pair<uint32_t, size_t>> places;
  {
    const CollectorPause pause;
    const Scoped collect(on_other_number_, [&](uint32_t node, size_t at, PyObject* now) {
      places.emplace_back(node, at);
      return counts(now);
    });
    for (uint32_t i = 0; i < nodes_.size(); ++i) {
      if (!matches(i)) return std::nullopt;
    }
  }
  std::vector<NumberSlot> slots;
  for (const auto& [node, at] : places) {
    const py::object& key = values_[at - 1];
    const bool is_attribute = !origins_[node].label && PyUnicode_CheckExact(key.ptr());
    py::object name = is_attribute ? key : py::object();
    std::string path = path_of(static_cast<int32_t>(node), &name);
    if (is_attribute) path = (origins_[node].parent < 0 ? "" : path + ".") + std::string(text_of(key.ptr()));
    slots.push_back({nodes_[node].object, key, values_[at], std::move(name), std::move(path)});
  }
  return slots;
}

// A dict can have several nodes, each with its own filter.
std::vector<size_t> Snapshot::places_of(const NumberSlot& slot) const {
  std::vector<size_t> places;
  const auto look_in = [&](const Node& node) {
    for (size_t at = node.objects_begin; node.object == slot.dict && at < node.objects_end; ++at) {
      if (is_number_slot(node, at) && same_value(objects_[at - 1], slot.key.ptr())) places.push_back(at);
    }
  };
  const auto [begin, end] = watched_.equal_range(slot.dict);
  for (auto entry = begin; entry != end; ++entry) look_in(nodes_[entry->second]);
  for (size_t i = 0; begin == end && i < unwatched_.size(); ++i) look_in(nodes_[unwatched_[i]]);
  return places;
}

void Snapshot::let_vary(const NumberSlot& slot) {
  for (const size_t at : places_of(slot)) varying_.insert(at);
}

void Snapshot::for_each_part(c10::function_ref<void(PyObject*, ObjectKind, StatePart, const NameFilter&)> visit) const {
  for (const Node& node : nodes_) visit(node.object, node.kind, node.part, filters_[node.filter]);
}

void Snapshot::watch_dicts() {
  watched_.clear();
  unwatched_.clear();
  for (uint32_t i = 0; i < nodes_.size(); ++i) {
    if (nodes_[i].part == StatePart::Entries && dict_log::watch(nodes_[i].object)) {
      watched_.emplace(nodes_[i].object, i);
    } else {
      unwatched_.push_back(i);
    }
  }
  suspects_.clear();
  must_check_all_ = false;
  log_position_ = dict_log::end();
  layers_.clear();
}

std::vector<Snapshot::Layer> Snapshot::make_layers() const {
  std::vector<Layer> layers;
  std::vector<int32_t> layer_of(nodes_.size(), -1);  // a watched dict has none: the log tells when it is freed
  for (uint32_t index : unwatched_) {
    const int32_t holder = nodes_[index].holder;
    layer_of[index] = holder < 0 ? 0 : layer_of[holder] + 1;
    if (layer_of[index] == std::ssize(layers)) layers.emplace_back();
    layers[layer_of[index]].nodes.push_back(index);
  }
  for (Layer& layer : layers) {
    std::ranges::sort(layer.nodes, std::less(), [&](uint32_t index) { return nodes_[index].object; });
  }
  return layers;
}

// All nodes must match now.
void Snapshot::place_probes() {
  // Should this throw, no layer is left with some of its probes.
  std::vector<Layer> layers = layers_.empty() ? make_layers() : std::exchange(layers_, {});
  for (Layer& layer : layers) {
    layer.probes = {};
    layer.unprobed.clear();
    for (uint32_t index : layer.nodes) {
      const Node& node = nodes_[index];
      // The globals of a script change all the time, in entries that do not count.
      const uint64_t* version =
          node.part == StatePart::Entries && node.filter == 0 ? dict_log::version_of(node.object) : nullptr;
      if (version) {
        layer.probes.add_object(node.object, version);
      } else if (!probe_part(node.object, node.kind, node.part, filters_[node.filter], extras_, layer.probes)) {
        layer.unprobed.push_back(index);
      }
    }
    layer.probes.tensors().sort();
  }
  layers_ = std::move(layers);
}

bool Snapshot::all_match(const std::vector<uint32_t>& nodes) {
  return std::all_of(nodes.begin(), nodes.end(), [&](uint32_t node) { return matches(node); });
}

bool Snapshot::check_unwatched() {
  const CollectorPause pause;
  const auto holds = [&](const Layer& layer) { return layer.probes.hold() && all_match(layer.unprobed); };
  if (!layers_.empty() && std::all_of(layers_.begin(), layers_.end(), holds)) return true;
  // Some memory has changed, but perhaps to equal values.
  if (!all_match(unwatched_)) return false;
  place_probes();
  return true;
}

bool Snapshot::check_all() {
  for (uint32_t i = 0; i < nodes_.size(); ++i) {
    if (!matches(i)) return false;
  }
  watch_dicts();
  place_probes();
  return true;
}

bool Snapshot::Answer::holds() {
  PyObject* held = nullptr;
  if (variable) PyContextVar_Get(variable.ptr(), nullptr, &held);
  auto now = py::reinterpret_steal<py::object>(held);
  if (now && now.is(last_held)) return true;
  if (!same_value(value.ptr(), ask(getter).ptr())) return false;
  last_held = std::move(now);
  return true;
}

bool Snapshot::may_hold() {
  constexpr size_t kMaxSuspects = 64;
  failed_ = -1;
  if (!std::ranges::all_of(answers_, &Answer::holds)) return false;
  for (PyObject* local : thread_locals_) dict_of_thread_local(local);
  // From here to the end of the check no Python runs, so nothing frees what an earlier node has led to.
  const CollectorPause pause;
  if (!must_check_all_ && log_position_ != dict_log::end()) {
    const bool complete = dict_log::read(log_position_, [&](const dict_log::Change& change) {
      const auto [begin, end] = watched_.equal_range(change.dict);
      must_check_all_ |= begin != end && (change.freed || suspects_.size() > kMaxSuspects);
      for (auto entry = begin; entry != end && !must_check_all_; ++entry) add_once(suspects_, entry->second);
    });
    must_check_all_ |= !complete;
    log_position_ = dict_log::end();
  }
  if (must_check_all_) return check_all();
  // No watched dict was freed, so the suspects can be read before their parents are.
  if (!all_match(suspects_)) return false;
  suspects_.clear();
  return true;
}

std::string Snapshot::path_of(int32_t node, py::object* nearest_name) const {
  std::string path;
  for (; node >= 0; node = origins_[node].parent) {
    const Origin& origin = origins_[node];
    if (!origin.label) continue;
    if (origin.is_attribute && !*nearest_name) *nearest_name = origin.label;
    const std::string label = origin.is_attribute               ? std::string(text_of(origin.label.ptr()))
                              : origin.label.is(py::ellipsis()) ? "..."
                                                                : std::string(py::repr(origin.label));
    path.insert(0, origin.is_attribute ? "." + label : "[" + label + "]");
  }
  return path.empty() ? "its state" : path.substr(path[0] == '.');
}

size_t Snapshot::first_difference() const {
  const Node& node = nodes_[failed_];
  const size_t before = node.objects_end - node.objects_begin;
  const auto agrees = [&](size_t at) {
    PyObject* old = objects_[node.objects_begin + at];
    return old == reading_.objects[at] || (values_[node.objects_begin + at] && same_value(old, reading_.objects[at]));
  };
  size_t i = 0;
  while (i < before && i < reading_.objects.size() && agrees(i)) ++i;
  return i;
}

Snapshot::Change Snapshot::change() const {
  if (failed_ < 0) return {"a setting of torch or Python", {}, ""};
  const Node& node = nodes_[failed_];
  Change change{"", {}, Py_TYPE(node.object)->tp_name};
  if (node.part != StatePart::Entries && (node.kind != ObjectKind::Function || node.part != StatePart::Contents)) {
    change.path = path_of(static_cast<int32_t>(failed_), &change.name);
    return change;
  }
  const size_t i = first_difference();  // the entry, or the cell
  if (node.kind == ObjectKind::Function) {
    const py::object variables = borrowed(node.object).attr("__code__").attr("co_freevars");
    if (i >= kFirstCell && i - kFirstCell < py::len(variables)) change.name = variables[py::int_(i - kFirstCell)];
    change.path =
        change.name ? std::string(text_of(change.name.ptr())) : path_of(static_cast<int32_t>(failed_), &change.name);
    return change;
  }
  const Origin& origin = origins_[failed_];
  PyObject* key = i < reading_.objects.size() ? reading_.objects[i / 2 * 2] : nullptr;
  if (!origin.label && !text_of(key).empty()) change.name = borrowed(key);
  const bool is_attribute = static_cast<bool>(change.name);
  change.path = path_of(static_cast<int32_t>(failed_), &change.name);
  if (is_attribute) change.path = (origin.parent < 0 ? "" : change.path + ".") + std::string(text_of(key));
  return change;
}

std::optional<MutationCheck> Snapshot::mutation_check() const {
  std::vector<MutationCheck::Link> links;
  for (int64_t index = failed_; index >= 0; index = nodes_[index].holder) {
    const Node& node = nodes_[index];
    links.push_back({node.object, node.type, node.kind, node.part, filters_[node.filter]});
  }
  if (links.empty()) return std::nullopt;
  // Of a dict, only the entry that `change` names counts, if it was there before.
  if (const size_t i = first_difference();
      links[0].part == StatePart::Entries && i % 2 == 1 && PyUnicode_CheckExact(reading_.objects[i - 1])) {
    links[0].filter = {py::set(py::make_tuple(borrowed(reading_.objects[i - 1])))};
  }
  std::reverse(links.begin(), links.end());
  const auto is_first = [&](const py::object& object) { return object.ptr() == links[0].object; };
  py::object globals = std::ranges::any_of(held_, is_first) && links[0].part == StatePart::Entries
                           ? borrowed(links[0].object)
                           : py::object();
  return MutationCheck(std::move(links), std::move(globals), extras_);
}

int64_t Snapshot::index_of(PyObject* object) const {
  const auto found = index_.find(object);
  return found == index_.end() ? -1 : int64_t{found->second};
}

// Any large integer may be the id() of an argument, also as the digits in a short text.
void Snapshot::note_ids(PyObject* value) {
  constexpr int64_t kLowestId = 1 << 24;
  constexpr Py_ssize_t kLongestKey = 256;
  if (PyTuple_CheckExact(value)) {
    for (const py::handle item : py::handle(value)) note_ids(item.ptr());
  } else if (PyLong_CheckExact(value)) {
    int overflow = 0;
    const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (number > kLowestId) ids_.insert(number);
  } else if (PyUnicode_CheckExact(value) && PyUnicode_GET_LENGTH(value) <= kLongestKey) {
    const std::string_view text = text_of(value);
    for (size_t at = 0; (at = text.find_first_of("0123456789", at)) != std::string_view::npos;) {
      const bool is_hex = text.substr(at).starts_with("0x");
      int64_t number = 0;
      const char* digits = text.data() + at + (is_hex ? 2 : 0);
      at = std::from_chars(digits, text.data() + text.size(), number, is_hex ? 16 : 10).ptr - text.data();
      if (number > kLowestId) ids_.insert(number);
    }
  }
}

bool Snapshot::knows_id_of(PyObject* object) const {
  const auto address = reinterpret_cast<int64_t>(object);
  return !ids_.empty() && (ids_.contains(address) || ids_.contains(address >> 4));
}

std::vector<PyObject*> Snapshot::tensors_on(const void* storage) const {
  std::vector<PyObject*> tensors;
  const auto [begin, end] = storages_.equal_range(storage);
  for (auto entry = begin; entry != end; ++entry) tensors.push_back(entry->second);
  return tensors;
}

}  // namespace respool
