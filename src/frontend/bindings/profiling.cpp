#include "frontend/bindings/profiling.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include "cuda/call_tracing.h"
#include "engine/aten/modes.h"
#include "engine/profile/scope_paths.h"
#include "frontend/bindings/tensor_state.h"
#include "frontend/cpython/dynamo.h"
#include "frontend/cpython/translated.h"
#include "frontend/region/region.h"
#include "frontend/region/session.h"
#include "frontend/trace/executed_code.h"

namespace respool {
namespace {

// Is given the module, and returns None or what to call afterwards with whether the call succeeded.
PyObject* call_observer = nullptr;

// A Profile, with what it needs from Python. Its notes go to src/report/readers/capture.cpp as JSON.
class PythonProfile {
 public:
  Profile& engine() { return profile_; }

  void call(const py::object& body, Profile::Mode mode) {
    translated([&] {
      profile_.begin(mode);
      const auto end = c10::make_scope_exit([&] { profile_.end(); });
      caller_ = PyEval_GetFrame();
      body();
    });
  }

  void begin(Profile::Mode mode) {
    translated([&] { profile_.begin(mode); });
    caller_ = nullptr;
  }

  py::list take_writes() {
    py::list writes;
    for (const auto& [bytes, before, count] : profile_.undo_log().take())
      writes.append(py::make_tuple(wrap(bytes), before.defined() ? wrap(before) : py::none(), count));
    return writes;
  }

  py::list take_notes() {
    py::list notes;
    for (const Note& note : profile_.take_notes()) notes.append(to_dict(note));
    return notes;
  }

  py::list scopes() const { return scopes_; }

 private:
  // The innermost line of the model's own code, or else the innermost line.
  Site locate() const {
    const PyGILState_STATE state = PyGILState_Ensure();
    const auto release = c10::make_scope_exit([&] { PyGILState_Release(state); });
    Site site;
    py::object held = borrowed(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    for (auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr()); frame && frame != caller_;) {
      const py::object code = owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
      const auto info = CodeInfo::of(reinterpret_cast<PyCodeObject*>(code.ptr()));
      if (info->is_model || site.file < 0) site = {-1, info->file, PyFrame_GetLineNumber(frame)};
      if (info->is_model) break;
      frame = PyFrame_GetBack(frame);
      held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(frame));
    }
    return site;
  }

  // Scopes are numbered in the order of their first use, from 1. The call itself is 0.
  int number_of(int32_t path) {
    if (path == ScopePaths::kEmpty) return 0;
    if (const auto found = numbers_.find(path); found != numbers_.end()) return found->second;
    const ScopePaths::Label label = ScopePaths::global().last_of(path);
    const int parent = number_of(ScopePaths::global().parent_of(path));
    scopes_.append(py::dict(py::arg("parent") = parent, py::arg("name") = label.name,
                            py::arg("kind") = label.is_module ? "module" : "signpost"));
    return numbers_[path] = static_cast<int>(scopes_.size());
  }

  static py::list to_list(const std::vector<Note::Operand>& operands) {
    py::list list;
    for (const Note::Operand& operand : operands) {
      list.append(py::dict(py::arg("type") = c10::toString(operand.type), py::arg("bytes") = operand.bytes,
                           py::arg("sizes") = std::vector(operand.sizes.begin(), operand.sizes.end())));
    }
    return list;
  }

  py::dict to_dict(const Note& note) {
    constexpr std::array kKinds = {"scope", "op", "step", "graph", "wait"};
    std::vector<int> scopes;
    for (const int32_t path : note.scopes) scopes.push_back(number_of(path));
    py::dict dict(py::arg("kind") = kKinds[static_cast<size_t>(note.kind)], py::arg("scopes") = scopes);
    if (note.plan) {
      dict["plan"] = plans_.try_emplace({note.plan, note.caller}, plans_.size()).first->second;
      dict["step"] = note.step;
    }
    if (note.kind == Note::Kind::Graph) {
      py::list slots;
      for (const ScheduledStep& slot : note.slots)
        slots.append(py::dict(py::arg("stream") = slot.stream, py::arg("waits") = slot.waits));
      dict["slots"] = slots;
    } else if (note.kind == Note::Kind::Op || note.kind == Note::Kind::Step) {
      dict["name"] = note.name;
      dict["where"] = describe(note.site);
      dict["inputs"] = to_list(note.inputs);
      dict["results"] = to_list(note.results);
      if (note.bytes > 0) dict["bytes"] = note.bytes;
      if (note.flops > 0) dict["flops"] = note.flops;
    }
    return dict;
  }

  Profile profile_{[this] { return locate(); }};
  PyFrameObject* caller_ = nullptr;  // no part of the model
  py::list scopes_;
  std::unordered_map<int32_t, int> numbers_;
  std::map<std::pair<const void*, int32_t>, size_t> plans_;
};

// A shadow session plans as the original does, in the same memory and under the same budget, and never raises for a
// fallback.
std::shared_ptr<Session> shadow_of(const Session& session) {
  auto shadow = std::make_shared<Session>(session);
  shadow->on_fallback = shadow->on_gradients = py::none();
  shadow->audit = {};
  return shadow;
}

}  // namespace

bool is_call_observed() {
  return call_observer && !Profile::current() && !Region::is_in_call() && !c10::GradMode::is_enabled() &&
         !blocking_mode() && !is_compiling();
}

PyObject* call_observed(const py::object& module, c10::function_ref<PyObject*()> call) {
  const auto end = c10::make_scope_exit([] {
    if (Profile* profile = Profile::current()) profile->end();  // an interrupt can cut either hook short
  });
  const py::object finish = borrowed(call_observer)(module);
  if (finish.is_none()) return call();
  auto result = py::reinterpret_steal<py::object>(call());
  if (result) {
    finish(true);
    return result.release().ptr();
  }
  py::error_already_set error;
  finish(false);
  error.restore();
  return nullptr;
}

void add_profiling(py::module_ module) {
  add_tensor_state(module);
  py::enum_<Profile::Mode>(module, "Mode", py::module_local())
      .value("FOLLOW", Profile::Mode::Follow)
      .value("LOG_WRITES", Profile::Mode::LogWrites)
      .value("MARK_CALL", Profile::Mode::MarkCall)
      .value("MARK", Profile::Mode::Mark)
      .value("MARK_STEPS", Profile::Mode::MarkSteps)
      .value("MARK_PYTHON", Profile::Mode::MarkPython);
  py::enum_<Session::Phase>(module, "Phase", py::module_local())
      .value("EAGER", Session::Phase::Eager)
      .value("WARMING", Session::Phase::Warming)
      .value("SETTLED", Session::Phase::Settled);
  py::class_<PythonProfile>(module, "Profile", py::module_local())
      .def(py::init())
      .def("name_module", [](PythonProfile& self, const py::handle& module,
                             std::string path) { self.engine().name_module(module.ptr(), std::move(path)); })
      .def("call", &PythonProfile::call)
      .def("begin", &PythonProfile::begin)
      .def("end", [](PythonProfile& self) { self.engine().end(); })
      .def("python_us", [](PythonProfile& self) { return self.engine().python_time(); })
      .def("take_writes", &PythonProfile::take_writes)
      .def("devices",
           [](PythonProfile& self) {
             std::vector<std::string> names;
             for (const c10::Device& device : self.engine().devices()) names.push_back(device.str());
             return names;
           })
      .def("take_notes", &PythonProfile::take_notes)
      .def("scopes", &PythonProfile::scopes);
  module.def("trace_only_launches", &cuda::trace_only_launches);
  module.def("trace_no_calls", &cuda::trace_no_calls);
  module.def("observe_calls", [](const py::handle& observer) {
    Py_XSETREF(call_observer, observer.is_none() ? nullptr : Py_NewRef(observer.ptr()));
  });
  module.def("shadow_of", &shadow_of);
  module.def("set_phase", [](Session& session, Session::Phase phase) { session.phase = phase; });
  // The depth is 0 on a thread without a profile.
  module.def("enter_signpost", [](std::string name) {
    Profile* profile = Profile::current();
    return profile ? profile->enter_signpost(std::move(name)) : 0;
  });
  module.def("leave_signpost", [](size_t depth) {
    if (Profile* profile = Profile::current(); profile && depth > 0) profile->leave(depth);
  });
}

}  // namespace respool
