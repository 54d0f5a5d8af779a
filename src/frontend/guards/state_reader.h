#pragma once

#include <cstdint>
#include <vector>

#include "frontend/cpython/object_kind.h"
#include "frontend/cpython/torch_objects.h"
#include "frontend/guards/probes.h"

// Reading one aspect of an object's state. A snapshot is built, and later checked, through the same function.
namespace respool {

enum class StatePart : uint8_t {
  Attributes,  // which `__dict__` it has, and its slots
  Contents,    // by its kind: items, cells, a tensor's layout, a class's bases and names
  Entries,     // of a dict
  Fields,      // those that the filter names
  Order,       // of an OrderedDict
};

// A function reads as its code, its dict, its two kinds of defaults and then its cells.
inline constexpr size_t kFirstCell = 4;

struct Reading {
  std::vector<PyObject*> objects;  // borrowed; a dict gives key, value, key, value
  std::vector<int64_t> words;
  bool readable = true;
};

// Which entries of a dict, or which fields, count.
struct NameFilter {
  enum class Mode : uint8_t {
    Only,
    Except,
    Oldest,  // as many as there were; later ones do not count
  };
  py::object names;  // a set; all entries count if there is none
  Mode mode = Mode::Only;
  py::object left_out;  // may be null; a set of further keys, or of the indices of a function's cells
};

void read_part(PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter, TensorExtras extras,
               Reading& out);

// Probes the memory that `read_part` reads. False where that is not enough, and it must be read again.
bool probe_part(PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter, TensorExtras extras,
                Probes& probes);

// On a thread's first use, this runs the object's `__init__`.
py::object dict_of_thread_local(PyObject* local);

// The attribute through which torch lets a module's call be replaced. What respool puts there is not the model's state.
PyObject* entry_attribute();
void set_entry_type(PyTypeObject* type);
bool is_entry(PyObject* object);

}  // namespace respool
