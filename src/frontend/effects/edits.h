#pragma once

#include "frontend/guards/arguments.h"

// An edit gives one part of one of a call's objects new contents. Only what the call leaves counts: a change that it
// takes back is no edit.
namespace respool {

// What a call is given.
struct CallObjects {
  PyObject* args;
  PyObject* kwargs;   // may be null
  PyObject* carried;  // a list, or null; see carried_state.h
};

struct Edit {
  enum class Part : uint8_t {
    Entries,   // of a dict, which may be an object's attributes: key, value, key, value
    Items,     // of a list
    Appended,  // to a log
    Slots,
  };
  size_t object;  // its place among the objects of the call's structure
  Part part;

  bool operator==(const Edit&) const = default;
};

// In a list, this stands for a slot or an attribute that has no value.
PyObject* absent();
inline PyObject* or_absent(PyObject* value) { return value ? value : absent(); }
inline PyObject* unless_absent(PyObject* item) { return item == absent() ? nullptr : item; }

// Gives the part the contents that a list has. It runs no Python, as long as the caller holds the old ones.
void make_edit(PyObject* object, Edit::Part part, PyObject* contents);

// What each of a call's objects held at one moment.
class ObjectContents {
 public:
  explicit ObjectContents(const FlatArguments& arguments);

  // The edits since then. Nothing if something else has changed too, such as a set or the layout of a tensor.
  std::optional<std::vector<Edit>> edits() const;
  // A new list of the result, and then of a list for each edit with what that part holds now.
  py::list outcome(PyObject* result, std::span<const Edit> edits) const;
  // True if the edit has only put items after those of a list.
  bool only_appends(const Edit& edit) const;

  struct Held {
    PyTypeObject* type = nullptr;
    std::vector<py::object> items;  // or entries, in the order in which Python sees them
    std::vector<py::object> slots;
    py::object attributes;  // the dict, if it is one of the call's objects
    std::vector<py::object> others;
    std::vector<int64_t> words;
    size_t length = 0;  // of a log
  };
  const Held& held_by_object(size_t index) const { return held_[index]; }
  const FlatArguments& arguments() const { return arguments_; }

 private:
  Held read(size_t index) const;

  const FlatArguments& arguments_;
  std::vector<Held> held_;
};

}  // namespace respool
