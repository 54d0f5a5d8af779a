#pragma once

#include <unordered_set>

#include "engine/record/recorder.h"
#include "frontend/cpython/traps.h"
#include "frontend/trace/executed_code.h"

namespace respool {

// Watches one call from both sides: the recorder gets its ops, and Python's tracing hooks the lines that it runs
// and the C functions that this calls. Neither changes what the call does.
class Tracer final : Traps::Listener {
 public:
  explicit Tracer(std::span<const Input> inputs);

  // `watched` are C functions whose calls count even if C code makes them.
  py::object run(const std::function<py::object()>& call, std::vector<py::object> watched);

  Recorder& recorder() { return recorder_; }
  ExecutedCode& code() { return code_; }
  // The first lru_cache that the call has filled.
  const std::optional<FallbackReason>& cache_miss() const { return cache_miss_; }

  // True if the code may have made a number or a key from the address of an object that outlived the call.
  bool has_identified(PyObject* object) const { return identified_.contains(object); }

 private:
  static int on_event(PyObject* self, PyFrameObject* frame, int event, PyObject* argument);
  static int on_line(PyObject* self, PyFrameObject* frame, int event, PyObject* argument);
  void watch_for_dispatchers(int event, PyObject* argument);
  void on_call(PyFrameObject* frame);

  bool is_listening() const override { return !recorder_.inside_op() && !recorder_.fallback_reason(); }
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

  bool is_in_model(size_t frames_back) const;
  Site locate() const;

  ExecutedCode code_;
  std::vector<std::pair<PyFrameObject*, size_t>> frames_;  // each with its member of `code_`
  size_t scope_depth_;                                     // of the thread's profile, when the call began
  std::optional<int> away_depth_;                          // of frames, while the recorder looks away
  bool is_collecting_ = false;
  std::optional<FallbackReason> cache_miss_;
  std::unordered_set<PyObject*> identified_;
  Recorder recorder_;
};

}  // namespace respool
