#pragma once

#include <unordered_set>

#include "engine/launch/signal_poll.h"
#include "frontend/script/stretches.h"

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
    SegmentPrograms* segments = nullptr;          // to fuse with
    Recorder* recorder = nullptr;                 // that is recording this thread
    SteadyStretches::Layouts* layouts = nullptr;  // to fill, in a run without segments
  };
  bool run_body(const Way& way);
  // `run_body`, `outputs` and `take_outputs` are from now on of this stretch, which must be the next.
  void aim_at(const Stretch& stretch) {
    end_ = stretch.end;
    outputs_ = &stretch.outputs;
  }
  // The instruction with which `run_body` goes on.
  size_t start() const { return start_; }

  // The instruction at which the run has stopped.
  size_t stopped_at() const { return next_; }
  bool has_raised() const { return has_raised_; }
  // True if the body has written to an argument or to state, or drawn numbers.
  bool has_had_effects() const { return !backup_.is_empty(); }

  // For a run whose head is done: takes over the values of a run of another script that has failed a branch, if this
  // script does the same up to there. The body then starts at that branch.
  enum class Continuation : uint8_t {
    Taken,
    Unrelated,
    Hopeless,  // this script would fail an earlier branch
  };
  Continuation continue_from(ScriptRun& stopped);
  bool can_be_continued() const { return can_be_continued_; }
  // True if the body has got far enough for its work to be worth keeping.
  bool has_got_far() const;
  static constexpr size_t kShareWorthKeeping = 16;  // one part in so many

  // After the body.
  void undo() { backup_.restore(nullptr); }
  // A list of the script's outputs, which a plan can make in the body's place.
  py::list outputs() const;
  void take_outputs(const py::object& outputs);
  py::object outcome() const { return script_.outcome->build(arguments_, values_); }
  // What the call leaves in each variable, or null.
  std::vector<py::object> stores() const;
  bool has_variable_moved() const;
  // Makes the edits and the stores. If another thread has assigned to a variable since the run began, the call comes
  // after that if the head can work the store out again, and otherwise before it.
  void commit(const py::object& outcome);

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
  size_t start_;
  size_t end_;
  const std::vector<Register>* outputs_;
  size_t next_ = 0;
  int32_t mode_ = 0;
  bool has_raised_ = false;
  bool can_be_continued_ = false;
};

}  // namespace respool
