#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "engine/aten/fallback_reason.h"
#include "frontend/guards/mutation_check.h"
#include "frontend/guards/state_reader.h"
#include "frontend/guards/state_slot.h"
#include "frontend/trace/executed_code.h"

namespace respool {

// An entry of a dict that holds an int or a float, such as an attribute.
struct NumberSlot {
  PyObject* dict;  // borrowed; alive while a snapshot that has the slot holds
  py::object key;
  py::object value;  // the one that the snapshot had
  py::object name;   // of the nearest attribute or variable; may be null
  std::string path;

  bool operator==(const NumberSlot& other) const {
    return dict == other.dict && same_value(key.ptr(), other.key.ptr());
  }
};

// The Python state that some code can see from some objects, as it was at one moment.
//
// It keeps no module, tensor or container alive. Nodes stand after the node that refers to them, so a check that goes
// in order only visits objects that are still there. If another object has taken the address of one, its own node
// then compares it as it would have compared the old one.
class Snapshot {
 public:
  // The caller must hold the same roots whenever it checks. What lies in the slots is left out.
  Snapshot(const std::vector<Root>& roots, const ExecutedCode& code, std::span<const StateSlot> left_out);

  bool holds() { return may_hold() && check_unwatched(); }
  // The part of the check whose time does not grow with the model.
  bool may_hold();
  // How many objects the rest of the check visits.
  size_t unwatched_count() const { return unwatched_.size(); }

  // After `holds` has said no: what changed, as "self.blocks.0.scale", and the name nearest to it.
  struct Change {
    std::string path;
    py::object name;
    std::string type;  // of the object that changed
  };
  Change change() const;
  // After `holds` has said no: the path to what changed, if it can be found again.
  std::optional<MutationCheck> mutation_check() const;

  // If nothing but numbers in dicts differs from what it was: those. `counts` says what else counts as a number now.
  std::optional<std::vector<NumberSlot>> changed_numbers(bool (*counts)(PyObject*) = is_number);
  // For each difference but those, the nearest place above it. Nothing if there is none that holds only data. An
  // attribute whose name is in `passing` counts as a part of its owner, unless that is a module.
  std::optional<std::vector<StatePlace>> changed_places(const py::set& passing);
  bool has_number(const NumberSlot& slot) const { return !places_of(slot).empty(); }
  // From now on the slot may hold any number.
  void let_vary(const NumberSlot& slot);
  bool has_varying_numbers() const { return !varying_.empty(); }

  // Visits each part that it compares. The snapshot must hold now.
  void for_each_part(c10::function_ref<void(PyObject*, ObjectKind, StatePart, const NameFilter&)> visit) const;

  // Why the state cannot be guarded, or nothing.
  const std::optional<FallbackReason>& fallback_reason() const { return fallback_reason_; }

  // The C functions that the state leads to and that a replay must not skip. A recording has to watch for their calls.
  std::vector<py::object> take_unsafe_functions() { return std::exchange(unsafe_functions_, {}); }

  // The object's place in the snapshot, or -1. Valid while the snapshot holds.
  int64_t index_of(PyObject* object) const;
  // The tensors on a storage.
  std::vector<PyObject*> tensors_on(const void* storage) const;
  bool has_storage(const void* storage) const { return storages_.contains(storage); }
  bool has_generator(const void* generator) const { return generators_.contains(generator); }
  // True if the state holds the id() or the hash() of an object.
  bool knows_id_of(PyObject* object) const;
  // Counts the ids in a value of the arguments as the state's too.
  void note_ids(PyObject* value);
  // The attributes that attrgetters of the state look up, and that the model's code does not spell out.
  const py::set& names_in_getters() const { return names_in_getters_; }
  // True if the state reaches a NumPy array or another buffer.
  bool has_buffers() const { return has_buffers_; }
  // The few objects other than values that the snapshot keeps alive, for the garbage collector.
  const std::vector<py::object>& held() const { return held_; }
  TensorExtras extras() const { return extras_; }

 private:
  friend class SnapshotBuilder;
  class PlaceFinder;

  Snapshot() = default;

  struct Node {
    PyObject* object;
    PyTypeObject* type;
    uint64_t version;  // of a dict, where Python keeps one
    int32_t holder;    // the node that keeps the object alive while it matches; -1 for a root, or one that is held
    uint32_t objects_begin;
    uint32_t objects_end;
    uint32_t words_begin;
    uint32_t words_end;
    uint16_t filter;
    ObjectKind kind;
    StatePart part;
  };

  struct Answer {
    py::object getter;
    py::object value;
    // A ContextVar that holds the setting, if the getter is slow, and the immutable object that it last held.
    py::object variable;
    py::object last_held;

    bool holds();
  };
  // How a node was reached, for messages.
  struct Origin {
    int32_t parent;
    py::object label;  // an attribute's name, a key or an index; none for a step that users do not write
    bool is_attribute;
  };

  // The unwatched nodes whose holders are watched, or in the layer before. So they can be read in any order.
  struct Layer {
    std::vector<uint32_t> nodes;  // by address
    Probes probes;
    std::vector<uint32_t> unprobed;
  };

  bool matches(uint32_t index);
  std::vector<size_t> places_of(const NumberSlot& slot) const;
  bool is_number_slot(const Node& node, size_t at) const;
  bool all_match(const std::vector<uint32_t>& nodes);
  bool check_all();
  bool check_unwatched();
  void watch_dicts();
  std::vector<Layer> make_layers() const;
  void place_probes();
  size_t first_difference() const;  // among the objects of the node that failed
  std::string path_of(int32_t node, py::object* nearest_name) const;

  std::vector<Node> nodes_;
  std::vector<Origin> origins_;
  std::vector<PyObject*> objects_;
  std::vector<py::object> values_;      // for each of `objects_`: the same, owned, if it is compared by value
  std::unordered_set<size_t> varying_;  // among `objects_`
  // While `changed_numbers` runs: takes a node and one of its objects that differs, and says whether to go on.
  std::function<bool(uint32_t, size_t, PyObject*)> on_other_number_;
  std::vector<int64_t> words_;
  std::vector<NameFilter> filters_;
  std::vector<py::object> held_;
  std::vector<py::object> unsafe_functions_;
  TensorExtras extras_;
  std::optional<FallbackReason> fallback_reason_;
  std::vector<Answer> answers_;           // of getters
  std::vector<PyObject*> thread_locals_;  // among `held_`
  std::unordered_set<int64_t> ids_;
  py::set names_in_getters_;
  bool has_buffers_ = false;

  std::unordered_map<PyObject*, uint32_t> index_;
  std::unordered_multimap<const void*, PyObject*> storages_;
  std::unordered_set<const void*> generators_;

  std::unordered_multimap<PyObject*, uint32_t> watched_;  // dicts, and their nodes
  std::vector<uint32_t> unwatched_;                       // the nodes that every check visits
  std::vector<uint32_t> suspects_;                        // watched nodes whose dict has changed
  std::vector<Layer> layers_;                             // the short way through `unwatched_`, once they have matched
  uint64_t log_position_ = 0;
  bool must_check_all_ = false;
  int64_t failed_ = 0;  // a node, or -1 for an answer
  Reading reading_;
};

}  // namespace respool
