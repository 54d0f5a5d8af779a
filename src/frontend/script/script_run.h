#pragma once

#include <unordered_set>

#include "engine/launch/signal_poll.h"
#include "frontend/script/script.h"

namespace respool {

class SegmentPrograms;

// One run of a script, with the GIL. Unless its body is done, it leaves no trace, and Python can take the call.
class ScriptRun {
 public:
  // The script's guards on the state must hold now.
  // With `as_recorded`, the variables have the values that they had before the recorded call.
  ScriptRun(const Script& script, const FlatArguments& arguments, bool as_recorded = false);
  ScriptRun(const ScriptRun&) = delete;
  ScriptRun& operator=(const ScriptRun&) = delete;

  // These return false if a guard fails or a call raises, and throw what a signal's handler raises.
  bool run_head();
  struct Way {
    SegmentPrograms* segments = nullptr;  // to fuse with
    Recorder* recorder = nullptr;         // that is recording this thread
  };
  bool run_body(const Way& way);

  // The instruction at which the run has stopped.
  size_t stopped_at() const { return next_; }
  bool has_raised() const { return has_raised_; }
  // True if the body has written to an argument or to state, or drawn numbers.
  bool has_had_effects() const { return !backup_.is_empty(); }

  // After the body.
  void undo() { backup_.restore(nullptr); }
  py::object result() const { return script_.result->build(arguments_, values_); }
  // What the call leaves in each variable, or null. Before the body, only what the head has worked out.
  std::vector<py::object> stores() const;
  // Puts those into the state. If another thread has assigned to a variable since the run began, the call comes
  // after that if the head can work the store out again, and otherwise before it.
  void commit(std::vector<py::object> stores);

  const Script& script() const { return script_; }
  const std::vector<py::object>& initial_variables() const { return initial_; }
  std::vector<py::object>& values() { return values_; }

  // Runs the instructions of the segment that starts at the next one, and frees nothing.
  bool run_unfused(const Segment& segment, Recorder& recorder);
  StateBackup& backup() { return backup_; }

 private:
  bool run_instructions(const Way& way);
  bool execute(const Instruction& instruction, Recorder* recorder);
  PyObject* evaluate(const Instruction& instruction, Recorder* recorder);
  bool bind(const Instruction& instruction, const Pattern& pattern, PyObject* result);
  bool needs_backup(const Instruction& instruction);
  bool is_older(const c10::StorageImpl* storage);
  void enter_mode(int32_t mode);

  const Script& script_;
  const FlatArguments& arguments_;
  std::vector<py::object> values_;  // by register
  std::vector<py::object> initial_;
  std::vector<py::object> held_;           // what other threads could drop from the state meanwhile
  std::unordered_set<const void*> older_;  // the storages of the arguments and the state, once a write has asked
  StateBackup backup_;
  size_t next_ = 0;
  int32_t mode_ = 0;
  bool has_raised_ = false;
};

}  // namespace respool
