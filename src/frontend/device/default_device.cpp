#include "frontend/device/default_device.h"

#include <list>
#include <optional>

#include "frontend/cpython/call_trap.h"
#include "frontend/cpython/dynamo.h"
#include "frontend/cpython/errors.h"
#include "frontend/device/factories.h"

namespace respool {

// A device that has been a default. It lives for good, so that guards meet the same objects in every block.
struct SavedDefault::Choice {
  py::object device;
  py::object mode;      // torch's DeviceContext for it
  py::object stand_in;  // what torch remembers in place of a mode: it has `device` and `__exit__`
};

namespace {

using DeviceChoice = SavedDefault::Choice;

thread_local SavedDefault::State our_default;

// torch.compile turns itself on and off with `set_eval_frame`. It knows nothing of our default: its guards and its
// caches would hand out a graph that was made for another. So for the length of a compiled call ours becomes torch's.
std::optional<CallTrap> compiler_switch;

void set_our_default(SavedDefault::State state) {
  if (state.choice && !our_default.choice) {
    hold_factory_traps();
    compiler_switch->hold();
  } else if (!state.choice && our_default.choice) {
    release_factory_traps();
    compiler_switch->release();
  }
  our_default = state;
}

void begin_compiled_call(PyObject* frame) {
  our_default.compiled_call = frame;
  if (device_modes().empty()) set_device_modes({{0, our_default.choice->mode}});  // else an inner default holds
}

void end_compiled_call() {
  our_default.compiled_call = nullptr;
  DeviceModes modes = device_modes();
  if (modes.empty() || !modes.front().second.is(our_default.choice->mode)) return;
  modes.erase(modes.begin());
  for (auto& mode : modes) --mode.first;
  set_device_modes(modes);
}

// The frame of the wrapper that torch.compile or torch.compiler.disable has put around a function.
PyObject* switching_frame() {
  const py::object frame = borrowed(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  if (!frame) return Py_None;
  const bool is_helper = text_of(frame.attr("f_code").attr("co_name").ptr()) == "_maybe_set_eval_frame";
  return is_helper ? frame.attr("f_back").ptr() : frame.ptr();
}

PyObject* switch_compiler(PyObject*, PyObject* const* arguments, size_t count_and_flag, PyObject* keywords) {
  try {
    if (our_default.choice && PyVectorcall_NARGS(count_and_flag) == 1) {
      const bool turns_on = arguments[0] != Py_None;
      if (turns_on && !our_default.compiled_call) begin_compiled_call(switching_frame());
      if (!turns_on && our_default.compiled_call && our_default.compiled_call == switching_frame()) end_compiled_call();
    }
  } catch (...) {
    raise_in_python(std::current_exception());
    return nullptr;
  }
  return compiler_switch->call(arguments, count_and_flag, keywords);
}

// torch.set_default_device ends the default that it finds.
void end_our_default(const py::args&) {
  if (our_default.compiled_call) end_compiled_call();
  set_our_default({});
}

const DeviceChoice& choice_of(const py::handle& device) {
  static auto* const choices = new std::list<DeviceChoice>;
  for (const DeviceChoice& choice : *choices) {
    if (choice.device.equal(device)) return choice;
  }
  py::object stand_in = py::module_::import("types").attr("SimpleNamespace")(
      py::arg("device") = device, py::arg("__exit__") = py::cpp_function(end_our_default));
  DeviceChoice choice{borrowed(device.ptr()), make_device_mode(device), std::move(stand_in)};
  return choices->emplace_back(std::move(choice));
}

}  // namespace

void find_compiler_hooks() { compiler_switch.emplace(compiler_hooks().attr("set_eval_frame"), switch_compiler); }

PyObject* default_device() {
  return our_default.choice && !our_default.compiled_call ? our_default.choice->device.ptr() : nullptr;
}

SavedDefault::SavedDefault() : ours_(our_default) {}

void SavedDefault::replace(const py::handle& device) const {
  const DeviceChoice* choice = device.is_none() ? nullptr : &choice_of(device);
  const bool is_in_compiled_call = choice && is_compiling();
  remember_device_mode(choice ? choice->stand_in : py::object());
  set_device_modes({});
  set_our_default({choice});
  if (is_in_compiled_call) begin_compiled_call(Py_None);  // which outlasts this default
}

void SavedDefault::restore() const {
  if (thread_ != std::this_thread::get_id()) {
    throw std::runtime_error("respool: a default device must be left on the thread that entered it");
  }
  // Only a call of torch.set_default_device on this thread gives it a claim on what the threads share.
  const py::object remembered = remembered_device_mode();
  const bool is_stand_in = our_default.choice && remembered.is(our_default.choice->stand_in);
  if (remembered && !is_stand_in && !remembered.is(remembered_)) set_shared_device(shared_);
  remember_device_mode(remembered_);
  set_device_modes(modes_);
  set_our_default(ours_);
}

}  // namespace respool
