#pragma once

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "frontend/script/tracked_number.h"
#include "frontend/trace/tracer.h"

namespace respool {

// Within tuples, lists and dicts. Null holds none. With `counts`, only a tensor that passes that.
bool holds_tensor(PyObject* object, bool (*counts)(PyObject*) = nullptr, int depth = 0);

// Writes the script of one tracked run. Once it has met something that a script cannot hold, it only passes calls on.
class ScriptWriter {
 public:
  // `tracer` watches the run, which follows the recording `leader`. The arguments are those that the run gets. Any of
  // their numbers that is not tracked is pinned.
  ScriptWriter(Tracer& tracer, const Recording& leader, const FlatArguments& arguments, const Snapshot& state,
               TrackedNumbers& numbers);
  ScriptWriter(const ScriptWriter&) = delete;
  ScriptWriter& operator=(const ScriptWriter&) = delete;
  ~ScriptWriter();

  // This thread's, while the thread runs the model's own code. Otherwise null.
  static ScriptWriter* current();

  py::object track_variable(const NumberSlot& slot);

  // These work on any thread, and write an instruction if it has a writer.
  static py::object compute(PyObject* function, PyObject* arguments);
  static void pin(PyObject* tracked);

  // A call into torch. `run` makes it with untracked arguments. If it turns out to have nothing to do with tensors,
  // it is no instruction. Nor is one that torch hands to the Python of a subclass or a kernel, whose own calls are.
  struct TorchCall {
    Instruction::Kind kind;
    PyObject* function;
    std::string_view name;
    PyObject* arguments;
    PyObject* keywords;  // may be null
  };
  py::object call(const TorchCall& call, c10::function_ref<PyObject*(PyObject*, PyObject*)> run);

  void refuse(const std::string& reason);
  // That of this thread's tracked run, even once it writes no script, unless a finalizer or a signal's handler runs.
  static Tracer* tracer_of_thread();

  // While it is set, a float that is added is pinned: `sum` adds exact floats with compensation, and others without.
  // It stays set once the call has changed NumPy's error state, which a script would not have.
  bool pins_floats = false;

  // `left` has the number that the run has left in each variable. Throws FallbackReason.
  Script finish(PyObject* outcome, std::vector<Edit> edits, std::span<const py::object> left);

 private:
  struct MadeTensor {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> pin;  // keeps the key from being used again
    Register place;
  };

  py::object write_compute(PyObject* function, PyObject* arguments);
  Operand operand_of(PyObject* object);
  Operand sequence_operand(Operand::Kind kind, PyTypeObject* type, std::span<PyObject* const> items);
  Register register_of(PyObject* object);
  Register made_register(PyObject* object) const;
  py::object bind(py::object result, bool tracks_numbers, Pattern& pattern);
  void note_effects(Instruction& instruction, const TorchCall& call, size_t first_op);
  int32_t mode_for(const TorchCall& call);
  void check_no_ops_since_last_call();
  void on_python_frame();
  void note_branch(Instruction& instruction);
  void add(Instruction instruction);

  Tracer& tracer_;
  const Recording& leader_;
  const FlatArguments& arguments_;
  const Snapshot& state_;
  Script script_;
  std::optional<FallbackReason> problem_;
  TrackedNumbers& numbers_;
  std::vector<py::object> tracked_variables_;
  std::unordered_map<const c10::TensorImpl*, MadeTensor> tensors_;
  std::unordered_map<PyObject*, Register> state_registers_;
  std::vector<const MadeTensor*> maybe_alive_;
  std::unordered_set<Register> from_data_;  // the numbers that depend on tensors' values
  std::unordered_set<Register> pinned_;
  std::map<std::vector<int64_t>, py::object> computed_;  // by function and operands
  int64_t ops_seen_ = 0;
  bool is_in_call_ = false;
  const TorchCall* call_ = nullptr;  // that is in torch's C++
  const void* default_device_;
  std::vector<PyObject*> function_modes_;
};

}  // namespace respool
