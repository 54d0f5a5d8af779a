#pragma once

#include <unordered_set>

#include "engine/record/recorder.h"
#include "frontend/cpython/traps.h"
#include "frontend/trace/executed_code.h"
#include "frontend/trace/probing_calls.h"

namespace respool {

// Watches one call from both sides: the recorder gets its ops, and Python's tracing hooks the lines that it runs
// and the C functions that this calls. Neither changes what the call does.
class Tracer final : Traps::Listener {
 public:
  explicit Tracer(std::span<const Input> inputs);
  // For a mock run of the call that `leader` has just watched. If it takes another way through the Python, that is the
  // fallback reason, and from then on each op, each call of an unsafe C function and each new line of the model's
  // raises.
  Tracer(std::span<const Input> inputs, Tracer& leader);

  // `watched` are C functions whose calls count even if C code makes them.
  py::object run(const std::function<py::object()>& call, std::vector<py::object> watched);

  Recorder& recorder() { return recorder_; }
  ExecutedCode& code() { return code_; }
  // The first lru_cache that the call has filled.
  const std::optional<FallbackReason>& cache_miss() const { return cache_miss_; }

  // True if the code may have made a number or a key from the address of an object that outlived the call.
  bool has_identified(PyObject* object) const { return identified_.contains(object); }

  // The objects other than tensors to which it has assigned through a property in C. Some may be gone.
  const std::map<PyObject*, Site>& property_owners() const { return property_owners_; }

  // Why the call cannot have a script, whatever a mock run would show.
  const std::optional<FallbackReason>& script_obstacle() const { return script_obstacle_; }
  // What ends a mock run that has strayed. `except Exception` does not catch it.
  static PyObject* given_up_error();

  bool is_listening() const override { return !recorder_.inside_op() && !recorder_.fallback_reason(); }
  Site locate() const;

  std::function<void()> on_python_frame;  // may be empty; is told of each function that the call enters
  // May be empty. In a mock run it is told of every event, also after the run has strayed or while it looks away.
  std::function<void(PyFrameObject*, int event)> on_python_event;

 private:
  static int on_mocked_event(PyObject* self, PyFrameObject* frame, int event, PyObject* argument);
  static int on_event(PyObject* self, PyFrameObject* frame, int event, PyObject* argument);
  static int on_line(PyObject* self, PyFrameObject* frame, int event, PyObject* argument);
  void watch_for_dispatchers(int event, PyObject* argument);
  void on_call(PyFrameObject* frame);
  void account_for(Recorder::PythonOp& op, PyFrameObject* frame);
  bool stops_at(PyFrameObject* frame) const;
  void pass(PyFrameObject* frame, int event);
  uint32_t waypoint(PyFrameObject* frame, int event) const;
  bool starts_signal_handler(PyFrameObject* frame, int event);
  void look_away_from(PyFrameObject* frame);
  bool is_unwatched(PyFrameObject* frame, int event, PyObject* argument);

  void on_builtin(PyObject* builtin) override;
  void on_raw_access(std::string_view method, PyObject* tensor) override;
  void on_attribute(PyObject* name) override;
  void on_dict_read(PyObject* owner) override;
  void on_module_lookup(PyObject* name) override;
  void on_identity(PyObject* object, bool by_hash) override;
  void on_getter(PyObject* getter) override { code_.add_getter(getter); }
  void on_cache_miss(PyObject* cached_function) override;
  void on_unguardable(FallbackReason fallback_reason) override;
  void on_collection(bool starts) override;
  void on_property_assignment(PyObject* owner) override;

  bool is_frame_without_ops() const;
  bool is_entering_with() const;
  bool is_in_model(size_t frames_back) const;

  ExecutedCode code_;
  std::vector<std::pair<PyFrameObject*, size_t>> frames_;  // each with its member of `code_`
  PyFrameObject* hooked_frame_ = nullptr;                  // the outermost one with a hook that an error calls too
  int64_t ops_at_last_call_ = 0;
  size_t frames_with_ops_ = 0;     // the outermost ones, in which an op had run by then
  size_t scope_depth_;             // of the thread's profile, when the call began
  std::optional<int> away_depth_;  // of frames, while the recorder looks away
  bool is_collecting_ = false;
  std::optional<FallbackReason> cache_miss_;
  std::unordered_set<PyObject*> identified_;
  std::map<PyObject*, Site> property_owners_;
  // Where each function was entered and left, each line began and each C function was called, in order.
  std::vector<uint32_t> way_;
  const Tracer* leader_ = nullptr;
  size_t passed_ = 0;  // of the leader's way
  PyFrameObject* unwatched_ = nullptr;
  bool is_probing_ = false;                 // that frame looks for a package
  py::list import_paths_ = import_paths();  // when the call began
  std::optional<FallbackReason> script_obstacle_;
  Recorder recorder_;
};

}  // namespace respool
