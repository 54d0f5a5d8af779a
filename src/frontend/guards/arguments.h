#pragma once

#include <c10/util/flat_hash_map.h>

#include <optional>
#include <span>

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
  struct Options {
    Detail detail = Detail::Exact;
    // The addresses of logs: lists that calls only append to. `add_varying` leaves their items out.
    std::span<const void* const> logs;
    // For a tracked run: the number or the log that an object stands for, or else the object.
    PyObject* (*stands_for)(PyObject*) = nullptr;
    const FlatArguments* older = nullptr;  // whose objects count by their identity alone
    bool ignores_generators = false;       // but for their devices, for code that draws from none of them
  };
  FlatArguments() = default;
  explicit FlatArguments(Options options) : options_(options) {}

  void add(PyObject* object);
  // In a structure, a number varies if it is the object, or if only objects that `can_be_copied` lead to it.
  void add_varying(PyObject* object);
  // Adds a list whose items `add_varying` has been given.
  void add_container(PyObject* list);
  // Adds a tensor without its identity, its class and its attributes.
  void add_layout(PyObject* tensor) { add_tensor(tensor, false); }
  // Adds the entries of a dict that is not itself part of the call. Null counts as empty.
  void add_items(PyObject* dict);
  // After the last object: works out the inputs.
  void finish() { inputs = grouper_.finish(layout_words()); }

  Signature signature;
  std::vector<PyObject*> objects;  // those with an identity, each once
  std::vector<PyObject*> tensors;
  std::vector<PyObject*> logs;
  std::vector<Root> roots;  // objects whose state a snapshot must guard
  std::vector<Input> inputs;
  bool has_generators = false;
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

  // The place of an object in `objects`, or -1.
  int index_of(PyObject* object) const;
  // True if its contents are part of the signature.
  bool is_taken_apart(size_t index) const { return traits_[index].is_taken_apart; }
  // True if some way to it leads through an object that cannot be copied.
  bool is_fixed(size_t index) const { return traits_[index].is_fixed; }

 private:
  // How an object is reached.
  struct Way {
    int depth = 0;
    bool in_object = false;
    bool may_vary = false;

    Way fixed() const { return {depth, in_object, false}; }
  };
  struct Traits {
    bool is_taken_apart = false;
    bool is_fixed = false;
  };

  void add(PyObject* object, Way way);
  bool add_varying_value(PyObject* object, Way way);
  bool is_varying_value(PyObject* object) const;
  bool add_identity(PyObject* object, Way way);
  void add_contents(PyObject* object, ObjectKind kind, Way way);
  void add_attributes(PyObject* object, ObjectKind kind, Way way);
  void add_entries(PyObject* dict, Way way);
  void add_tensor(PyObject* object, bool in_object);
  void add_root(PyObject* object);
  void word(int64_t value) { signature.words.push_back(value); }
  PyObject* original(PyObject* object) const { return options_.stands_for ? options_.stands_for(object) : object; }
  std::vector<int64_t>& layout_words() { return options_.detail == Detail::Exact ? signature.words : layouts; }

  Options options_{Detail::Exact, {}, nullptr, nullptr, false};
  std::vector<Traits> traits_;  // for each of `objects`
  ska::flat_hash_map<PyObject*, int> index_;
  InputGrouper grouper_;
};

// Whether an object of this kind can be made again from its contents and its attributes.
bool can_be_copied(PyObject* object, ObjectKind kind);

}  // namespace respool
