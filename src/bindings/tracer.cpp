#include "bindings/tracer.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "bindings/builtin_rules.h"
#include "bindings/traps.h"

namespace respool {
namespace {

thread_local Tracer* tracing = nullptr;

}  // namespace

Tracer::Tracer(std::span<const Input> inputs) : recorder_(inputs, [this] { return locate(); }) {}

// Reads only this thread's own frames, which are suspended, so it needs no GIL.
Site Tracer::locate() const {
  if (frames_.empty()) return {};
  const auto in_model =
      std::find_if(frames_.rbegin(), frames_.rend(), [](const auto& f) { return f.second->is_model; });
  const auto& [frame, info] = in_model == frames_.rend() ? frames_.back() : *in_model;
  return {scope_, info->file, PyFrame_GetLineNumber(frame)};
}

int Tracer::on_event(PyObject*, PyFrameObject* frame, int event, PyObject* argument) {
  Tracer* tracer = tracing;
  if (!tracer || tracer->recorder_.inside_op()) return 0;
  try {
    if (event == PyTrace_CALL) {
      tracer->frames_.emplace_back(frame, &tracer->code_.add(frame));
    } else if (event == PyTrace_RETURN && !tracer->frames_.empty() && tracer->frames_.back().first == frame) {
      tracer->frames_.pop_back();
    } else if (event == PyTrace_C_CALL && !tracer->recorder_.refusal()) {
      if (std::optional<Refusal> refusal = objection_to(argument)) {
        refusal->site = tracer->locate();
        tracer->recorder_.refuse(std::move(*refusal));
      }
    }
  } catch (const std::exception& error) {
    tracer->recorder_.refuse({std::string("tracing failed: ") + error.what(), "", {}});
  }
  return 0;
}

py::object Tracer::run(const std::function<py::object()>& call) {
  const Traps traps(recorder_, [this] { return locate(); });
  PyThreadState* thread = PyThreadState_Get();
  // Inside a debugger's or a profiler's own callback, Python reports nothing.
  if (thread->tracing) recorder_.refuse({"it is called from a debugger's prompt", "", {}, true});
  // A collection would run finalizers that are not the model's.
  const auto leave = c10::make_scope_exit(
      [this, profiler = thread->c_profilefunc, state = borrowed(thread->c_profileobj), collects = PyGC_Disable()] {
        const py::error_scope pending;
        PyEval_SetProfile(profiler, state.ptr());
        tracing = nullptr;
        frames_.clear();
        recorder_.stop();
        if (collects) PyGC_Enable();
      });
  tracing = this;
  PyEval_SetProfile(on_event, nullptr);
  return call();
}

}  // namespace respool
