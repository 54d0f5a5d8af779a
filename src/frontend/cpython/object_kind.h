#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "frontend/cpython/python.h"
// After Python.h.
#include <structmember.h>

// What can be known about a Python object without running its code.
namespace respool {

// What an object holds in its C part. An instance of a Python class has attributes besides.
enum class ObjectKind : uint8_t {
  Value,  // immutable; equal ones cannot be told apart
  Token,  // nothing in its C part can change
  Plain,  // nothing but its attributes
  Tensor,
  Generator,
  Tuple,
  List,
  Set,
  Dict,
  Function,
  Builtin,
  Class,
  Module,    // a Python module, not torch's
  Holder,    // only references to other objects, which the garbage collector can list: a partial, a bound method
  Memo,      // a function under functools.lru_cache
  MemoLink,  // an entry of one that is bounded
  ContextVar,
  WeakRef,
  ThreadLocal,
  Bytes,   // a buffer, such as a NumPy array
  Opaque,  // state that cannot be read
};

ObjectKind kind_of(PyObject* object);

// The nearest base of a class that is written in C.
PyTypeObject* native_base(PyTypeObject* type);

// Whether the object may have a `__dict__` or slots besides its contents.
bool has_attributes(PyObject* object, ObjectKind kind);
bool has_slots(PyObject* object);

// The object's `__dict__`, or null if it has none yet.
PyObject* dict_of(PyObject* object);

// For objects of kind Value, and tuples of them. Floats are compared by their bits.
bool same_value(PyObject* a, PyObject* b);
bool is_value(PyObject* object);

bool is_numpy_float(PyObject* object);
// The object if it is one of NumPy's, or else such an item of a tuple of values, or null.
PyObject* numpy_object_in(PyObject* object);
// Python's or NumPy's, and of no subclass.
bool is_float(PyObject* object);
// A float, or an exact int of at most 128 bits, as in a UUID: what a script takes for a value that may vary.
bool is_number(PyObject* object);
// Appends words that tell it from any other number of its type.
void append_number(PyObject* number, std::vector<int64_t>& key);
int64_t hash_of_number(PyObject* number);

// Of a list or a tuple of any class: list, tuple or torch.Size.
PyTypeObject* plain_type_of_sequence(PyObject* sequence);

// A list, a tuple or a torch.Size that takes over these items. No constructor looks at them.
py::object make_sequence(PyTypeObject* type, std::span<py::object> items);

// The objects that a Holder refers to.
std::vector<PyObject*> held_by(PyObject* holder);

// Copies a buffer's description and bytes. False if it is too large to compare on every call, or holds objects.
bool append_bytes(PyObject* object, std::vector<int64_t>& key);

// The dict in which a Memo keeps its results, or its links if it is bounded.
PyObject* table_of_memo(PyObject* wrapper);

// A full cache gives its oldest link a new key and a new result.
struct MemoLink {
  PyObject base;
  MemoLink* previous;
  MemoLink* next;
  Py_hash_t hash;
  PyObject* key;
  PyObject* result;
};

// A logger, or the manager of all loggers.
bool is_logging_type(PyTypeObject* type);

// As the object's C class has it, whatever Python a subclass would run.
py::object native_attribute(PyObject* object, const char* name);

bool is_deque(PyObject* object);
bool is_defaultdict(PyObject* dict);
bool is_user_dict(PyObject* object);

// The keys of a dict in the order in which Python sees them, which for an OrderedDict is not the dict's own.
std::vector<PyObject*> ordered_keys(PyObject* dict);

// Declares a type of ours a Holder.
void register_holder(PyTypeObject* type);

// Calls `visit(name, slot)` for each of the object's `__slots__`. An unset one holds null.
template <typename Visitor>
void for_each_slot(PyObject* object, Visitor&& visit) {
  for (PyTypeObject* type = Py_TYPE(object); type->tp_flags & Py_TPFLAGS_HEAPTYPE; type = type->tp_base) {
    if (!reinterpret_cast<PyHeapTypeObject*>(type)->ht_slots) continue;
    for (const PyMemberDef* member = type->tp_members; member && member->name; ++member) {
      visit(member->name, *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + member->offset));
    }
  }
}

bool is_process_group(std::string_view type_name);

}  // namespace respool
