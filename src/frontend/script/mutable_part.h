#pragma once

#include <optional>
#include <span>

#include "frontend/guards/state_reader.h"

namespace respool {

// A part of an object's state that Python can change, and that can be put back.
class MutablePart {
 public:
  using Contents = std::vector<py::object>;

  static std::optional<MutablePart> of(PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter);

  PyObject* dict() const { return form_ == Form::Entries ? object_.ptr() : nullptr; }
  // Whether attributes, globals or cells can lie in it.
  bool has_names() const { return form_ <= Form::Cells; }
  bool is_buffer() const { return form_ == Form::Buffer; }

  // What it holds now, if that is not `known`. It runs no Python.
  std::optional<Contents> read_if_changed(const Contents& known, Reading& scratch) const;
  // Null if those contents have nothing of this name.
  PyObject* find(std::string_view name, const Contents& contents) const;
  // Takes back the difference between two readings, but for what has changed again since.
  void undo(const Contents& before, const Contents& after) const;

 private:
  enum class Form : uint8_t { Entries, Slots, Cells, List, Set, Deque, Order, Buffer };

  MutablePart(PyObject* object, ObjectKind kind, StatePart part, NameFilter filter, Form form)
      : object_(borrowed(object)), kind_(kind), part_(part), filter_(std::move(filter)), form_(form) {}

  py::object object_;
  ObjectKind kind_;
  StatePart part_;
  NameFilter filter_;
  Form form_;
};

}  // namespace respool
