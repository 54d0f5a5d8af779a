#include "frontend/trace/tracer.h"

#include <algorithm>

#include "base/hash.h"
#include "engine/aten/recording_pause.h"
#include "engine/profile/profile.h"
#include "frontend/cpython/dynamo.h"
#include "frontend/cpython/function_watch.h"
#include "frontend/cpython/torch_objects.h"
#include "frontend/trace/builtin_rules.h"
#include "frontend/trace/python_kernels.h"

namespace respool {
namespace {

struct Hook {
  Py_tracefunc function;
  py::object state;
};

// What Python tells a profiler and a debugger.
struct Hooks {
  Hook profiler;
  Hook debugger;
};

constexpr size_t kLongestWay = 1 << 24;
constexpr const char* kOtherWay = "a second run of the same call takes another way through its Python";

thread_local Tracer* tracing = nullptr;

// A signal's handler is given the frame that it has interrupted.
bool is_signal_handler(PyFrameObject* frame) {
  const auto caller = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  const auto is_caller = [&](const py::handle& value) { return value.is(caller); };
  for (const py::handle value : owned(PyFrame_GetLocals(frame)).attr("values")()) {
    if (is_caller(value) || (PyTuple_CheckExact(value.ptr()) && std::any_of(value.begin(), value.end(), is_caller)))
      return true;
  }
  return false;
}

// For a bound `requires_grad_`. Otherwise null.
PyObject* tensor_whose_grad_is_switched(PyObject* builtin) {
  if (!PyCFunction_Check(builtin)) return nullptr;
  const auto* function = reinterpret_cast<PyCFunctionObject*>(builtin);
  const bool is_it = function->m_self && std::string_view(function->m_ml->ml_name) == "requires_grad_";
  return is_it && is_tensor_type(Py_TYPE(function->m_self)) ? function->m_self : nullptr;
}

// Hooks that were registered with `always_call`.
bool has_hooks_for_errors(PyFrameObject* frame) {
  const py::object module = owned(PyFrame_GetLocals(frame))["self"];
  const py::object attributes = owned(PyObject_GenericGetDict(module.ptr(), nullptr));
  return py::len(attributes["_forward_hooks_always_called"]) > 0 ||
         py::len(owned(PyFrame_GetGlobals(frame))["_global_forward_hooks_always_called"]) > 0;
}

#if PY_VERSION_HEX >= 0x030d0000
thread_local py::object* printed_error = nullptr;  // where `set_or_raise` wants it

// Takes the error that the setter would print from sys.unraisablehook, and raises it. Other threads' go on to the
// user's.
bool set_or_raise(void (*set)(Py_tracefunc, PyObject*), Py_tracefunc function, PyObject* state) {
  constexpr const char* kHook = "unraisablehook";
  static PyObject* users_hook = nullptr;
  static PyObject* const own_hook = py::cpp_function([](const py::object& report) {
                                      if (printed_error) {
                                        *printed_error = report.attr("exc_value");
                                      } else if (users_hook && users_hook != Py_None) {
                                        borrowed(users_hook)(report);
                                      }
                                    })
                                        .release()
                                        .ptr();
  if (PyObject* now = PySys_GetObject(kHook); now != own_hook) Py_XSETREF(users_hook, Py_XNewRef(now));
  py::object error;
  py::object* const outer = std::exchange(printed_error, &error);
  PySys_SetObject(kHook, own_hook);
  set(function, state);
  if (PySys_GetObject(kHook) == own_hook) PySys_SetObject(kHook, users_hook);
  printed_error = outer;
  if (!error) return true;
  PyErr_SetRaisedException(error.release().ptr());
  return false;
}
#endif

// Audit hooks run before a hook is set, and can raise. PyEval_SetProfile and PyEval_SetTrace only print that error.
bool try_to_set(const Hooks& hooks) {
  PyThreadState* thread = PyThreadState_Get();
  const auto& [profiler, debugger] = hooks;
  const auto has_profiler = [&] {
    return thread->c_profilefunc == hooks.profiler.function && thread->c_profileobj == hooks.profiler.state.ptr();
  };
  const auto has_debugger = [&] {
    return thread->c_tracefunc == hooks.debugger.function && thread->c_traceobj == hooks.debugger.state.ptr();
  };
#if PY_VERSION_HEX < 0x030d0000
  return (has_profiler() || _PyEval_SetProfile(thread, profiler.function, profiler.state.ptr()) == 0) &&
         (has_debugger() || _PyEval_SetTrace(thread, debugger.function, debugger.state.ptr()) == 0);
#else
  return PyErr_CheckSignals() == 0 &&
         (has_profiler() || set_or_raise(PyEval_SetProfile, profiler.function, profiler.state.ptr())) &&
         (has_debugger() || set_or_raise(PyEval_SetTrace, debugger.function, debugger.state.ptr())) && has_profiler() &&
         has_debugger();
#endif
}

// False if an audit hook forbids it. An error that a further try does not repeat is no such ban: it comes from a
// signal's handler, and is kept in `raised` like any interrupt.
bool set_hooks(const Hooks& hooks, std::exception_ptr& raised) {
  constexpr int kTries = 3;
  std::exception_ptr passing;
  for (int tries = 0; tries < kTries; ++tries) {
    if (try_to_set(hooks)) {
      if (passing) raised = passing;
      return true;
    }
    if (!PyErr_Occurred()) continue;
    const py::error_already_set error;
    (is_interrupt(error) ? raised : passing) = std::make_exception_ptr(error);
  }
  return false;
}

}  // namespace

Tracer::Tracer(std::span<const Input> inputs)
    : scope_depth_(Profile::current() ? Profile::current()->depth() : 0),
      recorder_(inputs, [this] { return locate(); }) {
  recorder_.follow_into_python();
}

Tracer::Tracer(std::span<const Input> inputs, Tracer& leader)
    : scope_depth_(leader.scope_depth_),
      leader_(&leader),
      recorder_(
          inputs, [this] { return locate(); }, &leader.recorder_.recording()) {
  recorder_.follow_into_python();
}

// Reads only this thread's own frames, which are suspended, so it needs no GIL.
Site Tracer::locate() const {
  if (frames_.empty() || recorder_.fallback_reason())
    return {};  // once there is a fallback reason, frames are not tracked
  const auto is_model = [&](const auto& entry) { return code_.members()[entry.second].info->is_model; };
  const auto in_model = std::find_if(frames_.rbegin(), frames_.rend(), is_model);
  const auto& [frame, member] = in_model == frames_.rend() ? frames_.back() : *in_model;
  const Profile* profile = Profile::current();
  const auto handles = [&](const auto& entry) {
    return code_.members()[entry.second].info->handles_error_at(entry.first);
  };
  return {profile ? profile->path_below(scope_depth_) : -1, code_.members()[member].info->file,
          code_.members()[member].info->line_at(frame), hooked_frame_ || std::ranges::any_of(frames_, handles)};
}

bool Tracer::is_in_model(size_t frames_back) const {
  return frames_.size() > frames_back &&
         code_.members()[frames_[frames_.size() - 1 - frames_back].second].info->is_model;
}

// Torch's compiler and its higher-order operators, such as `cond` and flex attention, read the thread's dispatch keys
// for themselves. With the recorder's among them, the one compiles again and the others fail. So it looks away until
// the frame that has switched the compiler on, or that reads the keys, has returned.
void Tracer::watch_for_dispatchers(int event, PyObject* argument) {
  if (away_depth_) {
    *away_depth_ += event == PyTrace_CALL ? 1 : event == PyTrace_RETURN ? -1 : 0;
    if (*away_depth_ >= 0) return;
  }
  const bool compiles = is_compiling();
  const bool is_away = compiles || (event == PyTrace_C_CALL && reads_dispatch_keys(argument));
  if (!is_away && !away_depth_) return;
  if (compiles) recorder_.refuse(under_compiler(locate()));
  if (is_away) recorder_.refuse({"it calls a higher-order operator, such as torch.cond", "", locate()});
  away_depth_ = is_away ? std::optional(0) : std::nullopt;
  Recorder::look_away(is_away);
}

// A snapshot reaches the kernels of a custom_op through its definition. Any other must be a function that is given
// nothing but the op's arguments, since no guard would reach a bound object, a partial's arguments or a default.
void Tracer::account_for(Recorder::PythonOp& op, PyFrameObject* frame) {
  const std::string& name = op.handle.operator_name().name;
  code_.add_operator(name);
  const bool is_defined = !definition_of_operator(py::str(name)).is_none();
  op.is_accounted_for = is_defined || is_in_model(0);
  if (is_defined || !is_in_model(0) || has_only_arguments_of_op(frame, op.handle.schema().arguments().size())) return;
  on_unguardable({"the kernel of " + name + " has an object, a default or an argument that respool cannot reach",
                  "Register it with torch.library.custom_op.",
                  {}});
}

void Tracer::look_away_from(PyFrameObject* frame) {
  unwatched_ = frame;
  ++RecordingPause::depth();
}

// True for the events of that frame, and of those that it calls.
bool Tracer::is_unwatched(PyFrameObject* frame, int event, PyObject* argument) {
  if (!unwatched_) return false;
  if (event == PyTrace_RETURN && frame == unwatched_) {
    unwatched_ = nullptr;
    --RecordingPause::depth();
    if (std::exchange(is_probing_, false) && argument != Py_None)
      on_unguardable({"it looks for a package that is there but not imported",
                      Advice::for_program("Import that package before the call."),
                      {}});
  }
  return true;
}

void Tracer::on_call(PyFrameObject* frame) {
  if (PyObject* getter = getter_for_frame(frame)) {
    if (!std::ranges::equal(items_of(import_paths().ptr()), items_of(import_paths_.ptr())))
      return on_unguardable({"it changes where Python looks for packages", "", {}});
    code_.add_getter(getter);
    is_probing_ = true;
    return look_away_from(frame);
  }
  if (on_python_frame) on_python_frame();
  if (std::exchange(ops_at_last_call_, recorder_.op_count()) != recorder_.op_count()) frames_with_ops_ = frames_.size();
  frames_with_ops_ = std::min(frames_with_ops_, frames_.size());
  frames_.emplace_back(frame, code_.add(frame));
  if (Recorder::PythonOp* op = recorder_.op_in_python()) {
    recorder_.enter_python();
    if (!op->is_accounted_for) account_for(*op, frame);
  }
  const CodeInfo& info = *code_.members()[frames_.back().second].info;
  if (info.calls_hooks && !hooked_frame_ && has_hooks_for_errors(frame)) hooked_frame_ = frame;
  if (info.matches_collections) code_.add_getter(abc_registry_getter());
}

uint32_t Tracer::waypoint(PyFrameObject* frame, int event) const {
  size_t hash = 0;
  if (event == PyTrace_CALL) mix(hash, owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame))).ptr());
  mix(hash, event, PyFrame_GetLasti(frame), 0);
  return hash >> 32;
}

void Tracer::pass(PyFrameObject* frame, int event) {
  if (!leader_) {
    if (way_.size() < kLongestWay) return way_.push_back(waypoint(frame, event));
    if (!script_obstacle_) script_obstacle_ = {"it runs too many lines of Python", "", {}};
  } else if (passed_ < leader_->way_.size() && leader_->way_[passed_] == waypoint(frame, event)) {
    ++passed_;
  } else if (!recorder_.fallback_reason()) {
    recorder_.refuse({kOtherWay, "", locate()});
  }
}

// What a handler does is real, and no part of the call.
bool Tracer::starts_signal_handler(PyFrameObject* frame, int event) {
  if (event != PyTrace_CALL || recorder_.inside_op()) return false;
  const bool is_expected = passed_ < leader_->way_.size() && leader_->way_[passed_] == waypoint(frame, event);
  if (is_expected || !is_signal_handler(frame)) return false;
  look_away_from(frame);
  return true;
}

void Tracer::on_property_assignment(PyObject* owner) {
  if (!is_tensor_type(Py_TYPE(owner))) {
    property_owners_.emplace(owner, locate());
  } else if (!script_obstacle_) {
    script_obstacle_ = {"it assigns to a property of a tensor, such as .data", "", locate()};
  }
}

// A lock that such a function has held protects only Python's state, which is guarded. A generator holds its locks
// while its caller goes on.
bool Tracer::is_frame_without_ops() const {
  if (frames_.size() <= frames_with_ops_ || recorder_.op_count() != ops_at_last_call_) return false;
  const auto* code = reinterpret_cast<PyCodeObject*>(code_.members()[frames_.back().second].info->code.ptr());
  return (code->co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)) == 0;
}

bool Tracer::is_entering_with() const {
  if (frames_.empty()) return false;
  const auto& [frame, member] = frames_.back();
  return code_.members()[member].info->with_entries.contains(PyFrame_GetLasti(frame));
}

void Tracer::on_builtin(PyObject* builtin) {
  if (is_entering_with() && is_start_of_lock(builtin)) return;  // the block is judged at its end
  if (PyObject* tensor = tensor_whose_grad_is_switched(builtin); tensor && !recorder_.is_temporary(tensor_of(tensor)))
    on_property_assignment(tensor);
  if (recorder_.op_in_python() && !is_in_model(0) && !is_in_model(1) && passes_op_on(builtin)) return;
  if (PyObject* is_free = is_frame_without_ops() ? getter_for_end_of_lock(builtin) : nullptr) {
    code_.add_getter(is_free);
  } else if (std::optional<FallbackReason> fallback_reason = fallback_for(builtin)) {
    on_unguardable(std::move(*fallback_reason));
  } else if (recorder_.shares_autocast_cache() && clears_autocast_cache(builtin)) {
    on_unguardable({"it clears the cache of the caller's autocast", "", {}});
  } else if (PyObject* getter = getter_for(builtin)) {
    code_.add_getter(getter);
  }
}

void Tracer::on_unguardable(FallbackReason fallback_reason) {
  fallback_reason.site = locate();
  recorder_.refuse(std::move(fallback_reason));
}

void Tracer::on_raw_access(std::string_view method, PyObject* tensor) {
  if (method == "tolist") return recorder_.note_read(tensor_of(tensor));
  // The tape decides where a temporary starts, and an argument may start anywhere.
  if (method == "storage_offset" && recorder_.is_temporary(tensor_of(tensor))) return;
  on_unguardable({"it reaches a tensor's memory through ." + std::string(method) + "()",
                  "Make that code an operator, and give that to respool.vouch.",
                  {}});
}

void Tracer::on_attribute(PyObject* name) {
  if (!frames_.empty() && code_.members()[frames_.back().second].info->fills_module) return;
  if (PyUnicode_Check(name)) code_.add_computed_name(owned(PyUnicode_FromObject(name)).ptr());
}

void Tracer::on_dict_read(PyObject* owner) {
  if (!frames_.empty() && !PyModule_Check(owner)) {
    const auto& [frame, member] = frames_.back();
    if (code_.members()[member].info->keyed_dict_reads.contains(PyFrame_GetLasti(frame))) return;
  }
  code_.add_dict_read(owner);
}

void Tracer::on_module_lookup(PyObject* name) {
  if (PyUnicode_Check(name)) code_.add_module(owned(PyUnicode_FromObject(name)).ptr());
}

// A dict or a set that hashes a tensor keeps the tensor itself, and so do the tables of ids in Python's library.
void Tracer::on_identity(PyObject* object, bool by_hash) {
  const auto calls_hash_method = [&] {
    const ExecutedCode::Member& caller = code_.members()[frames_[frames_.size() - 2].second];
    const auto is_it = [](const CodeInfo::Use& use) { return text_of(use.name.ptr()) == "__hash__"; };
    return std::ranges::any_of(caller.info->uses, is_it);
  };
  if (by_hash || is_in_model(0) || (is_in_model(1) && calls_hash_method())) identified_.insert(object);
}

void Tracer::on_cache_miss(PyObject* cached_function) {
  if (cache_miss_) return;
  const py::object name = py::getattr(cached_function, "__name__", py::str("a function"));
  cache_miss_ = {"it fills the lru_cache of " + std::string(text_of(name.ptr())) + " in every call",
                 "Key the cache by what stays the same, such as sizes, and do not clear it between calls.", locate()};
}

// The finalizers that a collection runs are not the model's.
void Tracer::on_collection(bool starts) {
  if (std::exchange(is_collecting_, starts) != starts) RecordingPause::depth() += starts ? 1 : -1;
}

int Tracer::on_event(PyObject*, PyFrameObject* frame, int event, PyObject* argument) {
  Tracer* tracer = tracing;
  if (!tracer || tracer->is_unwatched(frame, event, argument) || tracer->recorder_.inside_op()) return 0;
  try {
    if (!tracer->leader_) tracer->watch_for_dispatchers(event, argument);
    if (tracer->recorder_.fallback_reason()) return 0;
    if (event == PyTrace_CALL || event == PyTrace_RETURN || event == PyTrace_C_CALL) tracer->pass(frame, event);
    if (event == PyTrace_CALL) {
      tracer->on_call(frame);
    } else if (event == PyTrace_RETURN && !tracer->frames_.empty() && tracer->frames_.back().first == frame) {
      tracer->frames_.pop_back();
      if (tracer->hooked_frame_ == frame) tracer->hooked_frame_ = nullptr;
    } else if (event == PyTrace_C_CALL) {
      tracer->on_builtin(argument);
    }
  } catch (py::error_already_set& error) {
    tracer->recorder_.refuse({std::string("tracing failed with ") + Py_TYPE(error.value().ptr())->tp_name, "", {}});
    if (!is_interrupt(error)) return 0;
    error.restore();
    return -1;
  } catch (const std::exception& error) {
    tracer->recorder_.refuse({std::string("tracing failed: ") + error.what(), "", {}});
  }
  return 0;
}

int Tracer::on_mocked_event(PyObject* self, PyFrameObject* frame, int event, PyObject* argument) {
  Tracer* tracer = tracing;
  if (!tracer) return 0;
  try {
    const bool is_away = tracer->is_unwatched(frame, event, argument) || tracer->starts_signal_handler(frame, event);
    if (tracer->on_python_event) tracer->on_python_event(frame, event);
    if (is_away || tracer->recorder_.inside_op()) return 0;
    // On the leader's way, the C functions are those that the leader has let pass.
    event == PyTrace_C_CALL ? tracer->pass(frame, event) : void(on_event(self, frame, event, argument));
    if (PyErr_Occurred()) return -1;
    if (event != PyTrace_C_CALL || !tracer->recorder_.fallback_reason() || !fallback_for(argument)) return 0;
    PyErr_SetNone(given_up_error());
  } catch (py::error_already_set& error) {
    error.restore();
  }
  return -1;
}

PyObject* Tracer::given_up_error() {
  static PyObject* const type = PyErr_NewException("respool.GivenUp", PyExc_BaseException, nullptr);
  return type;
}

// The lines that the leader ran include those that leave a `with` block or a `finally`, and name only what a snapshot
// has. Any other line of the model's, such as a handler's, could do what no one can undo.
bool Tracer::stops_at(PyFrameObject* frame) const {
  if (!leader_ || !recorder_.fallback_reason() || recorder_.inside_op() || leader_->code_.has_run_line(frame))
    return false;
  const py::object code = owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  return CodeInfo::of(reinterpret_cast<PyCodeObject*>(code.ptr()))->is_model;
}

int Tracer::on_line(PyObject*, PyFrameObject* frame, int event, PyObject*) {
  Tracer* tracer = tracing;
  if (event != PyTrace_LINE || !tracer) return 0;
  const bool is_followed = tracer->is_listening() && !tracer->frames_.empty() && tracer->frames_.back().first == frame;
  if (is_followed) tracer->pass(frame, event);
  if (tracer->stops_at(frame)) {
    PyErr_SetNone(given_up_error());
    return -1;
  }
  if (tracer->on_python_event) tracer->on_python_event(frame, event);
  if (is_followed) tracer->code_.add_line(tracer->frames_.back().second, frame);
  return 0;
}

py::object Tracer::run(const std::function<py::object()>& call, std::vector<py::object> watched) {
  const Traps traps(*this);
  const FunctionWatch watch(std::move(watched));
  PyThreadState* thread = PyThreadState_Get();
  // Inside a debugger's or a profiler's own callback, Python reports nothing.
  if (thread->tracing) recorder_.refuse({"it is called from a debugger's prompt", "", {}, true});
  Hooks others{{thread->c_profilefunc, borrowed(thread->c_profileobj)},
               {thread->c_tracefunc, borrowed(thread->c_traceobj)}};
  py::object result;
  std::exception_ptr raised;
  const Py_tracefunc profiler = leader_ ? on_mocked_event : on_event;
  if (!set_hooks({{profiler, {}}, {on_line, {}}}, raised)) {
    recorder_.refuse({"an audit hook forbids tracing it", "", {}, true});
  }
  if (recorder_.fallback_reason() && !leader_) Recorder::look_away(true);  // since nothing would tell it when to
  tracing = this;
  try {
    if (!raised && !(leader_ && recorder_.fallback_reason())) result = call();
  } catch (...) {
    raised = std::current_exception();
  }
  tracing = nullptr;
  frames_.clear();
  hooked_frame_ = nullptr;
  if (std::exchange(unwatched_, nullptr)) --RecordingPause::depth();
  if (leader_ && passed_ < leader_->way_.size()) recorder_.refuse({kOtherWay, "", {}});
  recorder_.stop();
  // The call may have started a debugger or a profiler, as `breakpoint()` does.
  if (thread->c_profilefunc != profiler) others.profiler = {thread->c_profilefunc, borrowed(thread->c_profileobj)};
  if (thread->c_tracefunc != on_line) others.debugger = {thread->c_tracefunc, borrowed(thread->c_traceobj)};
  set_hooks(others, raised);
  if (raised) std::rethrow_exception(raised);
  return result;
}

}  // namespace respool
