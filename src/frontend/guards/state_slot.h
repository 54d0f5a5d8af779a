#pragma once

#include "frontend/cpython/object_kind.h"

namespace respool {

// Where the state keeps one object: an entry of a dict, or a cell.
struct StateSlot {
  py::object holder;
  py::object key;          // a string; null for a cell
  bool is_listed = false;  // code may go through its dict in order, as through a module's buffers

  // Null if there is no such entry, or the cell is empty.
  PyObject* get() const { return key ? PyDict_GetItem(holder.ptr(), key.ptr()) : PyCell_GET(holder.ptr()); }

  // The number of entries before it, if it is listed.
  int64_t position() const {
    int64_t count = 0;
    PyObject* each = nullptr;
    for (Py_ssize_t at = 0;
         is_listed && PyDict_Next(holder.ptr(), &at, &each, nullptr) && !same_value(each, key.ptr());)
      ++count;
    return count;
  }

  void set(PyObject* value) const {
    if (value == get()) return;
    const int status = !key    ? PyCell_Set(holder.ptr(), value)
                       : value ? PyDict_SetItem(holder.ptr(), key.ptr(), value)
                               : PyDict_DelItem(holder.ptr(), key.ptr());
    if (status != 0) throw py::error_already_set();
  }

  bool operator==(const StateSlot& other) const {
    return holder.is(other.holder) && same_value(key.ptr(), other.key.ptr());
  }
};

// A slot by the object that owns it.
struct StatePlace {
  enum class Kind : uint8_t {
    Attribute,
    Buffer,  // of an nn.Module
    Global,  // the owner is the dict
    Cell,    // the owner is a function, and the key an index into its closure
  };
  Kind kind;
  py::object owner;
  py::object key;
  std::string path;
};

}  // namespace respool
