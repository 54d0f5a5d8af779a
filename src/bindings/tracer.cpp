#include "bindings/tracer.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "bindings/builtin_rules.h"
#include "bindings/torch_objects.h"

namespace respool {
namespace {

struct Hook {
  Py_tracefunc function;
  py::object state;
};

thread_local Tracer* tracing = nullptr;

}  // namespace

Tracer::Tracer(std::span<const Input> inputs) : recorder_(inputs, [this] { return locate(); }) {}

// Reads only this thread's own frames, which are suspended, so it needs no GIL.
Site Tracer::locate() const {
  if (frames_.empty() || recorder_.refusal()) return {};  // after a refusal, frames are not kept track of
  const auto is_model = [&](const auto& entry) { return code_.members()[entry.second].info->is_model; };
  const auto in_model = std::find_if(frames_.rbegin(), frames_.rend(), is_model);
  const auto& [frame, member] = in_model == frames_.rend() ? frames_.back() : *in_model;
  return {scope_, code_.members()[member].info->file, PyFrame_GetLineNumber(frame)};
}

bool is_compiling() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
}

void Tracer::on_call(PyFrameObject* frame) {
  if (is_compiling()) recorder_.refuse({"it calls code under torch.compile", "Leave out torch.compile.", locate()});
  frames_.emplace_back(frame, code_.add(frame));
}

void Tracer::on_builtin(PyObject* builtin) {
  if (std::optional<Refusal> refusal = objection_to(builtin)) {
    refusal->site = locate();
    recorder_.refuse(std::move(*refusal));
  } else if (is_getter(builtin)) {
    code_.add_getter(builtin);
  }
}

void Tracer::on_raw_access(std::string_view method, PyObject* tensor) {
  if (recorder_.inside_op()) return;
  if (method == "tolist") return recorder_.note_read(tensor_of(tensor));
  recorder_.refuse({"it reaches a tensor's memory through ." + std::string(method) + "()",
                    "Move that code into a small module of its own: the modules around it then replay.", locate()});
}

void Tracer::on_attribute(PyObject* name) {
  if (PyUnicode_CheckExact(name) && !recorder_.inside_op()) code_.add_computed_name(name);
}

int Tracer::on_event(PyObject*, PyFrameObject* frame, int event, PyObject* argument) {
  Tracer* tracer = tracing;
  if (!tracer || tracer->recorder_.inside_op() || tracer->recorder_.refusal()) return 0;
  try {
    if (event == PyTrace_CALL) {
      tracer->on_call(frame);
    } else if (event == PyTrace_RETURN && !tracer->frames_.empty() && tracer->frames_.back().first == frame) {
      tracer->frames_.pop_back();
    } else if (event == PyTrace_C_CALL) {
      tracer->on_builtin(argument);
    }
  } catch (const std::exception& error) {
    tracer->recorder_.refuse({std::string("tracing failed: ") + error.what(), "", {}});
  }
  return 0;
}

int Tracer::on_line(PyObject*, PyFrameObject* frame, int event, PyObject*) {
  Tracer* tracer = tracing;
  if (event == PyTrace_LINE && tracer && !tracer->recorder_.refusal() && !tracer->frames_.empty() &&
      tracer->frames_.back().first == frame) {
    tracer->code_.add_line(tracer->frames_.back().second, PyFrame_GetLineNumber(frame));
  }
  return 0;
}

py::object Tracer::run(const std::function<py::object()>& call) {
  const Traps traps(*this);
  PyThreadState* thread = PyThreadState_Get();
  // Inside a debugger's or a profiler's own callback, Python reports nothing.
  if (thread->tracing) recorder_.refuse({"it is called from a debugger's prompt", "", {}, true});
  const Hook profiler{thread->c_profilefunc, borrowed(thread->c_profileobj)};
  const Hook debugger{thread->c_tracefunc, borrowed(thread->c_traceobj)};
  const bool collects = PyGC_Disable() != 0;  // a collection would run finalizers that are not the model's
  const auto leave = c10::make_scope_exit([&] {
    const py::error_scope pending;
    PyEval_SetProfile(profiler.function, profiler.state.ptr());
    PyEval_SetTrace(debugger.function, debugger.state.ptr());
    tracing = nullptr;
    frames_.clear();
    recorder_.stop();
    if (collects) PyGC_Enable();
  });
  PyEval_SetProfile(on_event, nullptr);
  PyEval_SetTrace(on_line, nullptr);
  tracing = this;
  return call();
}

}  // namespace respool
