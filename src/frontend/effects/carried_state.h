#pragma once

#include "frontend/effects/edits.h"

// What a model keeps from one call for the next, as a step cache does, is carried: to plans and scripts it is one more
// argument, a list with the value of each such attribute or variable. Snapshots leave those out, and a store to one is
// an edit of the list.
namespace respool {

// The slots that one call carries.
class CarriedSlots {
 public:
  void add(StateSlot slot, std::string path);

  bool empty() const { return slots_.empty(); }
  const std::vector<StateSlot>& slots() const { return slots_; }
  const std::string& path(size_t index) const { return paths_[index]; }

  // A new list of what they hold now.
  py::list read() const;
  void write(PyObject* values) const;

  // The keys of the slots' dicts, in order.
  using Order = std::vector<std::vector<py::object>>;
  Order order() const;
  // True if `write` would have led from the order that they had to the one that they have.
  bool has_kept(const Order& before) const;

 private:
  std::vector<StateSlot> slots_;
  std::vector<std::string> paths_;
};

// What a region has learnt of the objects that its calls change. Nothing but speed rests on it.
class CarriedState {
 public:
  // The places that are left, as they are now.
  CarriedSlots slots();
  // The lists to take for logs. `given` has a call's arguments, and then what it carries.
  std::vector<const void*> logs(std::span<PyObject* const> given) const;
  bool has_logs() const { return !logs_.empty(); }
  bool empty() const { return places_.empty(); }

  // For a snapshot that no longer holds. True if more is carried from now on.
  enum class Change : uint8_t { ByCall, BetweenCalls };
  bool learn_places(Snapshot& state, Change change);
  // After a call with these edits. True if it has found a log.
  bool learn_logs(const ObjectContents& before, std::span<const Edit> edits, std::span<PyObject* const> given);
  // These are read, or cannot have a stand-in.
  void forget_logs(std::span<PyObject* const> lists);
  // Stops carrying the slots that lie within the arguments. True if there were any.
  bool drop_covered(const FlatArguments& arguments);
  // Carrying has led nowhere.
  void give_up();

  int traverse(visitproc visit, void* arg) const;

 private:
  static constexpr size_t kMaxPlaces = 1024;
  static constexpr size_t kMaxPlacesBetweenCalls = 8;
  static constexpr int kMaxLessons = 32;

  std::vector<StatePlace> places_;  // with a weak reference for each owner but a dict
  py::set passing_;                 // the names of attributes whose owners have died
  int lessons_ = 0;
  std::vector<const void*> logs_;
  std::vector<size_t> log_positions_;  // among what is given; whichever list is there is a log
  std::vector<const void*> read_lists_;
  std::vector<std::pair<const void*, Py_ssize_t>> appended_;  // to by recorded calls, with their lengths
};

}  // namespace respool
