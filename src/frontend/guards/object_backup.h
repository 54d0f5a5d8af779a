#pragma once

#include "frontend/guards/arguments.h"

namespace respool {

// The contents of the dicts, lists, sets, cells and slots that a call can reach. Code often sets a flag and resets it
// later, so a run that is cut short can leave them changed.
class ObjectBackup {
 public:
  // The snapshot must hold now.
  ObjectBackup(const Snapshot& state, const FlatArguments& arguments);

  // Puts back each change for which `is_ours` says so. It gets the key or name, if any, and the new object or null.
  void restore(c10::function_ref<bool(PyObject* key, PyObject* now)> is_ours) const;

 private:
  struct Saved {
    py::object object;
    ObjectKind kind;
    StatePart part;
    NameFilter filter;
    size_t begin;
    size_t end;
  };

  void add(PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter);

  std::vector<Saved> saved_;
  std::vector<py::object> contents_;
  Reading reading_;
};

}  // namespace respool
