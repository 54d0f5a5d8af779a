#pragma once

#include "engine/launch/frame.h"
#include "engine/record/recorder.h"
#include "frontend/guards/arguments.h"

namespace respool {

// How to make a call's result again without running its code. What existed before the call is returned as it is;
// containers, plain objects and tensors that the call made are made anew, with the same sharing among them.
class OutputTemplate {
 public:
  // Declares the new tensors to the recorder, and refuses there what it could not make again.
  OutputTemplate(PyObject* result, const FlatArguments& arguments, const Snapshot& state, Recorder& recorder);

  // For a script. `find_value` gives the place among the script's values of a number or a tensor that the call has
  // computed, or -1. Throws FallbackReason.
  using FindValue = c10::function_ref<int(PyObject*)>;
  OutputTemplate(PyObject* result, const FlatArguments& arguments, const Snapshot& state, FindValue find_value);

  // The places of the script's values that it needs.
  const std::vector<int>& values_used() const { return values_used_; }

  // Keeps alive the objects of the state that the result holds. The state must hold now.
  std::vector<py::object> hold_state() const;

  // Lists the objects that the template keeps alive, for the garbage collector.
  int traverse(visitproc visit, void* arg) const { return root_.traverse(visit, arg); }

  // What `hold_state` returned must still be there.
  py::object build(const FlatArguments& arguments, Frame& frame, const std::vector<View>& outputs) const;
  py::object build(const FlatArguments& arguments, std::span<const py::object> values) const;

 private:
  struct Part {
    enum class Source : uint8_t { Constant, State, Argument, Output, Value, Earlier, New };
    Source source = Source::Constant;
    py::object constant;              // or the class of a new object
    PyObject* state = nullptr;        // borrowed
    size_t index = 0;                 // of the argument, the output or the value
    size_t id = 0;                    // among the objects that are made
    bool inference = false;           // of an output
    bool requires_grad = false;       // of an output: a view of a weight does, even without grad
    bool is_view = false;             // of an output: autograd knows it as a view of its item
    int base = -1;                    // of an output on new memory: which of `bases_` it is, or views
    std::optional<uint8_t> creation;  // of an output that is a view: autograd's CreationMeta
    ObjectKind kind = ObjectKind::Plain;
    std::vector<Part> items;       // of a dict: key, value, key, value; of an output: the tensor that it views
    std::vector<Part> attributes;  // name, value, name, value
    std::vector<Part> slots;

    int traverse(visitproc visit, void* arg) const;
  };
  // A new tensor that results are, or view. Autograd passes a write through one of them on to the others.
  struct Base {
    View layout;
    int users = 0;
  };
  class Reader;
  class Builder;

  void read(Reader reader, PyObject* result);

  Part root_;
  std::vector<int> values_used_;
  std::vector<Base> bases_;
  size_t made_ = 0;
  std::vector<PyObject*> state_;
};

}  // namespace respool
