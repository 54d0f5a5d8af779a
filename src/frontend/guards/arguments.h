#pragma once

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
  void add(PyObject* object) { add(object, 0, false); }
  // Adds a tensor without its identity, its class and its attributes.
  void add_layout(PyObject* tensor) { add_tensor(tensor, false); }
  // Adds the entries of a dict that is not itself part of the call. Null counts as empty.
  void add_items(PyObject* dict);
  // After the last object: works out the inputs.
  void finish() { inputs = grouper_.finish(signature.words); }

  Signature signature;
  std::vector<PyObject*> objects;  // those with an identity, each once
  std::vector<PyObject*> tensors;
  std::vector<Root> roots;  // objects whose state a snapshot must guard
  std::vector<Input> inputs;
  std::optional<FallbackReason> fallback_reason;

  // The place of an object in `objects`, or -1.
  int index_of(PyObject* object) const;

 private:
  void add(PyObject* object, int depth, bool in_object);
  void add_contents(PyObject* object, ObjectKind kind, int depth, bool in_object);
  void add_entries(PyObject* dict, int depth, bool in_object);
  void add_tensor(PyObject* object, bool in_object);
  void add_root(PyObject* object);
  void word(int64_t value) { signature.words.push_back(value); }

  ska::flat_hash_map<PyObject*, int> index_;
  InputGrouper grouper_;
};

}  // namespace respool
