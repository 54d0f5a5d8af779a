#include "frontend/script/tracked_run.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>

#include "base/add_once.h"
#include "engine/profile/profile.h"
#include "frontend/cpython/errors.h"
#include "frontend/script/call_copy.h"
#include "frontend/script/exclusive_state.h"
#include "frontend/script/interception.h"
#include "frontend/script/script_writer.h"
#include "frontend/script/store_windows.h"

namespace respool {
namespace {

void check_can_be_tracked(const RecordedCall& call, const Snapshot& state) {
  static PyTypeObject* const default_device = type_named("torch.utils._device", "DeviceContext");
  const std::vector<PyObject*> modes = function_modes();
  const auto refuse = [](const char* reason, Site site = {}) { throw FallbackReason{reason, "", site}; };
  if (const auto& obstacle = call.tracer.script_obstacle()) throw FallbackReason(*obstacle);
  for (const Op& op : call.tracer.recorder().recording().tape.ops) {
    if (op.traits.collective) refuse("it calls a collective", op.site);  // a guard could fail after that
  }
  if (const auto site = call.tracer.code().number_identity_test()) refuse("it compares a number with `is`", *site);
  for (const auto& [owner, site] : call.tracer.property_owners()) {
    if (state.index_of(owner) >= 0 || call.before.arguments().index_of(owner) >= 0)
      refuse("it assigns to a built-in property, such as __class__", site);  // which no log takes back
  }
  if (call.tracer.recorder().has_reshaped_older()) refuse("it changes the layout of an argument or a weight in place");
  if (modes.size() > 1 || (modes.size() == 1 && Py_TYPE(modes[0]) != default_device))
    refuse("a TorchFunctionMode is active");
}

// One run. Until it is destroyed, whatever it has stored may hold tracked numbers.
class TrackedRun {
 public:
  TrackedRun(const RecordedCall& call, Snapshot& state, const std::vector<NumberSlot>& variables)
      : call_(call),
        state_(state),
        variables_(variables),
        copy_(call, state, numbers_),
        store_log_(state, copy_.structure()),
        tracer_(call.before.arguments().inputs, call.tracer),
        writer_(tracer_, call.tracer.recorder().recording(), copy_.structure(), state, numbers_) {}
  TrackedRun(const TrackedRun&) = delete;
  TrackedRun& operator=(const TrackedRun&) = delete;

  ~TrackedRun() {
    const py::error_scope pending;
    const auto end = c10::make_scope_exit([&] { numbers_.end(); });
    try {
      store_log_.undo(has_ended_well_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): only a lack of memory comes here
    }
  }

  py::object run() {
    const auto tracked_call = [&] {
      if (Interception::is_taken() || ExclusiveState::is_others())
        throw FallbackReason{"another thread is writing a script", "", {}};
      const Interception interception;
      const StoreWindows windows(store_log_, tracer_);
      const StoreWindows::Scope lending(any_store);
      const auto untrack = c10::make_scope_exit([&] {  // while other threads still wait
        const py::error_scope pending;
        untrack_variables();
        take_back_carried();
      });
      track_variables();
      lend_carried();
      const StoreWindows::Scope calling;
      return call_.call_python(copy_.objects().args, copy_.objects().kwargs);
    };
    // A run that is cut short leaves no mode and no ContextVar set.
    const py::object outer = owned(PyContext_CopyCurrent());
    const py::object context = owned(PyContext_CopyCurrent());
    if (PyContext_Enter(context.ptr()) != 0) throw py::error_already_set();
    const auto leave = c10::make_scope_exit([&, mode = CallMode::current()] {
      PyContext_Exit(context.ptr());
      if (!has_ended_well_) mode.enter(CallMode::current());
    });
    py::object result;
    try {
      const Profile::Mark unseen{Profile::Mark::Run()};
      result = tracer_.run(tracked_call, {});
    } catch (const py::error_already_set& error) {
      if (!error.matches(Tracer::given_up_error()) && (is_interrupt(error) || is_from_signal_handler(error))) throw;
      tracer_.recorder().refuse(
          {std::string("with its sizes tracked it raises ") + Py_TYPE(error.value().ptr())->tp_name, "", {}});
    }
    if (copy_.has_read_a_log()) throw FallbackReason{"it reads a list that keeps growing", "", {}};
    if (const auto& fallback_reason = tracer_.recorder().fallback_reason()) throw FallbackReason(*fallback_reason);
    if (const auto site = difference(call_.tracer.recorder().recording(), tracer_.recorder().recording())) {
      throw FallbackReason{"a second run of the same call has other ops", "", *site};
    }
    has_ended_well_ = true;
    for (const py::handle variable : context) {
      if (!outer.contains(variable) || !outer[variable].is(context[variable])) {
        throw FallbackReason{"it keeps a value in a ContextVar", "", {}};
      }
    }
    return result;
  }

  // The slots in which the run has left tracked numbers. Comparing the rest of the state pins whatever else it holds.
  std::vector<NumberSlot> stores() {
    const auto counts = [](PyObject* object) { return is_tracked(object) || is_number(object); };
    std::optional<std::vector<NumberSlot>> changed = state_.changed_numbers(counts);
    if (!changed) throw FallbackReason{"it keeps a size or a number in " + state_.change().path, "", {}};
    std::optional<std::vector<Edit>> edits = copy_.edits();
    has_ended_well_ = edits.has_value();
    if (!edits) throw FallbackReason{"it keeps a size or a number in an argument that cannot be copied", "", {}};
    if (!has_kept_order_) throw FallbackReason{"it deletes an attribute and sets it again", "", {}};
    edits_ = std::move(*edits);
    return std::move(*changed);
  }

  Script finish(PyObject* result) {
    for (size_t i = 0; i < after_.size(); ++i) {
      if (same_value(untracked(left_[i].ptr()).ptr(), after_[i].ptr())) continue;
      throw FallbackReason{variables_[i].path + " changed during the call", "", {}};
    }
    return writer_.finish(copy_.outcome(result, edits_).ptr(), edits_, left_);
  }

 private:
  void track_variables() {
    if (!variables_.empty() || !call_.carried.empty()) exclusive_.emplace();
    for (const NumberSlot& slot : variables_) {
      PyObject* now = PyDict_GetItem(slot.dict, slot.key.ptr());
      if (!now || !is_number(now)) throw FallbackReason{slot.path + " changed during the call", "", {}};
      after_.push_back(borrowed(now));
      if (PyDict_SetItem(slot.dict, slot.key.ptr(), writer_.track_variable(slot).ptr()) != 0)
        throw py::error_already_set();
    }
  }

  void untrack_variables() {
    for (size_t i = 0; i < after_.size(); ++i) {
      PyObject* now = left_.emplace_back(borrowed(PyDict_GetItem(variables_[i].dict, variables_[i].key.ptr()))).ptr();
      if (now && is_tracked(now)) PyDict_SetItem(variables_[i].dict, variables_[i].key.ptr(), after_[i].ptr());
    }
  }

  void lend_carried() {
    if (call_.carried.empty()) return;
    real_carried_ = call_.carried.read();
    call_.carried.write(copy_.objects().carried);
    order_ = call_.carried.order();
  }

  // What the run has left in the slots goes into the copy's list.
  void take_back_carried() noexcept {
    if (!real_carried_) return;
    try {
      make_edit(copy_.objects().carried, Edit::Part::Items, call_.carried.read().ptr());
      has_kept_order_ = !order_.empty() && call_.carried.has_kept(order_);
      call_.carried.write(real_carried_.ptr());
    } catch (const std::exception&) {  // only a lack of memory comes here
      has_kept_order_ = false;
    }
  }

  const RecordedCall& call_;
  Snapshot& state_;
  const std::vector<NumberSlot>& variables_;
  std::vector<py::object> after_;  // what the recorded call left in those
  std::vector<py::object> left_;   // and what this run did
  py::object real_carried_;        // what the recorded call left in the carried slots
  CarriedSlots::Order order_;
  bool has_kept_order_ = true;
  std::vector<Edit> edits_;
  std::optional<ExclusiveState> exclusive_;
  TrackedNumbers numbers_;
  CallCopy copy_;
  StoreLog store_log_;
  Tracer tracer_;
  ScriptWriter writer_;
  bool has_ended_well_ = false;
};

}  // namespace

bool is_as_it_was(const NumberSlot& slot) {
  constexpr double kRounding = 1e-14;
  PyObject* now = PyDict_GetItem(slot.dict, slot.key.ptr());
  if (!now || !PyFloat_CheckExact(now) || !PyFloat_CheckExact(slot.value.ptr())) return false;
  const double before = PyFloat_AS_DOUBLE(slot.value.ptr());
  return std::abs(PyFloat_AS_DOUBLE(now) - before) <= kRounding * std::abs(before);
}

// A store of a number that happens to be the same, as in `self.scale = self.scale * s / s`, shows only in a first run.
Script write_script(const RecordedCall& call, Snapshot& state) {
  check_can_be_tracked(call, state);
  std::vector<NumberSlot> variables = call.variables;
  for (int attempt = 0;; ++attempt) {
    for (const NumberSlot& slot : variables) {
      if (!state.has_number(slot)) throw FallbackReason{"it changes " + slot.path, "", {}};
      state.let_vary(slot);
    }
    if (!state.holds()) throw FallbackReason{state.change().path + " changed during the call", "", {}};
    std::vector<NumberSlot> more = variables;
    {
      TrackedRun run(call, state, variables);
      const py::object result = run.run();
      for (const NumberSlot& slot : run.stores()) add_once(more, slot);
      if (more.size() == variables.size()) return run.finish(result.ptr());
    }
    if (attempt > 0) throw FallbackReason{"it changes " + more.back().path, "", {}};
    variables = std::move(more);
  }
}

}  // namespace respool
