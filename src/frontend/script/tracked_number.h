#pragma once

#include <vector>

#include "frontend/script/script.h"

namespace respool {

// A tracked number stands for an int or a float during a tracked run. It is of neither type, so C code cannot read its
// value without asking, and whatever Python does with it reaches the script's writer. To type tests it is the number.
bool is_tracked(PyObject* object);
PyObject* value_of_tracked(PyObject* tracked);
Register register_of_tracked(PyObject* tracked);
void set_register_of_tracked(PyObject* tracked, Register source);

// Makes tracked numbers. When it ends, each that is still held anywhere turns into the number that it stood for.
class TrackedNumbers {
 public:
  TrackedNumbers() = default;
  TrackedNumbers(const TrackedNumbers&) = delete;
  TrackedNumbers& operator=(const TrackedNumbers&) = delete;
  ~TrackedNumbers() { end(); }

  // `number` must pass `is_number`.
  py::object make(PyObject* number, Register source);
  void end();

 private:
  std::vector<PyObject*> made_;  // owned
};

// The object with numbers in place of the tracked ones in it, within tuples, lists, dicts and slices. Only what holds
// any is copied. `visit` gets each tracked number. Null stays null.
py::object untracked(PyObject* object, c10::function_ref<void(PyObject*)> visit);
inline py::object untracked(PyObject* object) {
  return untracked(object, [](PyObject*) {});
}

// Likewise, and this thread's script is from now on only for those values.
py::object pinned(PyObject* object);

}  // namespace respool
