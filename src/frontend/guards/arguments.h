#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <optional>

#include "engine/aten/input_grouper.h"
#include "frontend/cpython/object_kind.h"
#include "frontend/guards/snapshot.h"

namespace respool {

// All that a plan assumes about a call's arguments. It keeps only immutable values alive.
struct Signature {
  std::vector<int64_t> words;
  std::vector<py::object> values;

  bool operator==(const Signature& other) const;
};

// Python objects taken apart: containers and plain objects by their contents, tensors by their layout and aliasing,
// and modules, functions and classes by their identity.
class FlatArguments {
 public:
  // A structure leaves out of its signature what a script takes as values: the tensors' sizes, strides and aliasing,
  // and the numbers that `add_varying` finds.
  enum class Detail : uint8_t { Exact, Structure };
  explicit FlatArguments(Detail detail = Detail::Exact) : detail_(detail) {}

  void add(PyObject* object) { add(object, 0, false); }
  // In a structure, numbers vary if they are the object, or lie in it within plain tuples, lists and dicts.
  void add_varying(PyObject* object) { add_varying(object, 0); }
  // A copy of an object that `add_varying` was given, with each such number replaced, in order. `on_copy` gets each
  // list, dict or tuple that has a place in `objects`.
  py::object with_numbers(PyObject* object, c10::function_ref<py::object(PyObject*)> replace,
                          c10::function_ref<void(PyObject* copy, int index)> on_copy) const;
  // Adds a tensor without its identity, its class and its attributes.
  void add_layout(PyObject* tensor) { add_tensor(tensor, false); }
  // Adds the entries of a dict that is not itself part of the call. Null counts as empty.
  void add_items(PyObject* dict);
  // After the last object: works out the inputs.
  void finish() { inputs = grouper_.finish(layout_words()); }

  Signature signature;
  std::vector<PyObject*> objects;  // those with an identity, each once
  std::vector<PyObject*> tensors;
  std::vector<Root> roots;  // objects whose state a snapshot must guard
  std::vector<Input> inputs;
  std::optional<FallbackReason> fallback_reason;

  // The attributes of UserDicts that the signature leaves out, since they list objects that cannot be read, as that of
  // a tokenizer's output does. The code must not reach them.
  struct Unread {
    PyObject* owner;
    py::object name;
    std::string type;
  };
  std::vector<Unread> unread;

  // Of a structure.
  std::vector<int64_t> layouts;
  std::vector<PyObject*> numbers;
  bool shares_numbers = false;  // a container with some of them is reached twice

  // The place of an object in `objects`, or -1.
  int index_of(PyObject* object) const;

 private:
  void add(PyObject* object, int depth, bool in_object);
  void add_varying(PyObject* object, int depth);
  bool add_identity(PyObject* object, int depth);
  void add_contents(PyObject* object, ObjectKind kind, int depth, bool in_object);
  void add_attributes(PyObject* object, int depth);
  void add_entries(PyObject* dict, int depth, bool in_object);
  void add_tensor(PyObject* object, bool in_object);
  void add_root(PyObject* object);
  void word(int64_t value) { signature.words.push_back(value); }
  std::vector<int64_t>& layout_words() { return detail_ == Detail::Exact ? signature.words : layouts; }

  Detail detail_;
  std::vector<int> with_numbers_;  // the places in `objects` of the containers that hold any
  ska::flat_hash_map<PyObject*, int> index_;
  InputGrouper grouper_;
};

}  // namespace respool
