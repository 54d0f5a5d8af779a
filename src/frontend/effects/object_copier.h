#pragma once

#include <c10/util/FunctionRef.h>

#include "frontend/effects/edits.h"

namespace respool {

// Makes a call's objects again as they were before it, so that it can run a second time where nobody sees it. Tensors
// are not copied, and a log gets a stand-in.
class ObjectCopier {
 public:
  // `must_stay` is true of an object that the code could tell from a copy.
  ObjectCopier(const ObjectContents& before, c10::function_ref<bool(PyObject*)> must_stay,
               c10::function_ref<py::object(PyObject*)> replace_number)
      : before_(before),
        must_stay_(must_stay),
        replace_number_(replace_number),
        copies_(before.arguments().objects.size()) {}

  // The object itself if it cannot be copied, and then with all that it holds.
  py::object copy(PyObject* object);

 private:
  py::object copy_sequence(PyTypeObject* type, std::span<const py::object> items);
  py::object copy_object(size_t index, ObjectKind kind);

  const ObjectContents& before_;
  c10::function_ref<bool(PyObject*)> must_stay_;
  c10::function_ref<py::object(PyObject*)> replace_number_;
  std::vector<py::object> copies_;
};

}  // namespace respool
