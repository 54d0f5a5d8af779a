#pragma once

#include "bindings/code_set.h"
#include "bindings/traps.h"
#include "engine/recorder.h"

namespace respool {

// Watches one call from both sides: the recorder gets its ops, and Python's tracing hooks the lines that it runs
// and the C functions that this calls. Neither changes what the call does.
class Tracer final : Traps::Listener {
 public:
  explicit Tracer(std::span<const Input> inputs);

  py::object run(const std::function<py::object()>& call);

  Recorder& recorder() { return recorder_; }
  CodeSet& code() { return code_; }
  // The lines whose ops ran where the model could have caught their errors.
  const Lines& caught_lines() const { return caught_lines_; }

 private:
  static int on_event(PyObject* self, PyFrameObject* frame, int event, PyObject* argument);
  static int on_line(PyObject* self, PyFrameObject* frame, int event, PyObject* argument);
  void watch_for_dispatchers(int event, PyObject* argument);
  void on_call(PyFrameObject* frame);
  void on_builtin(PyObject* builtin);
  void on_raw_access(std::string_view method, PyObject* tensor) override;
  void on_attribute(PyObject* name) override;
  Site locate() const;
  Site locate_op();

  CodeSet code_;
  std::vector<std::pair<PyFrameObject*, size_t>> frames_;  // each with its member of `code_`
  size_t scope_depth_;                                     // of the thread's profile, when the call began
  std::optional<int> away_depth_;                          // of frames, while the recorder looks away
  Lines caught_lines_;
  Recorder recorder_;
};

}  // namespace respool
