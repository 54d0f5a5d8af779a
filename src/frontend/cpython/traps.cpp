#include "frontend/cpython/traps.h"

#include <array>

#include "base/forks.h"
#include "frontend/cpython/method_trap.h"

namespace respool {
namespace {

constexpr std::array kTrapped = {"tolist", "numpy", "data_ptr", "const_data_ptr", "untyped_storage", "storage_offset"};

std::array<MethodTrap, kTrapped.size()> method_traps;
std::vector<ThreadId> armed_threads;
Traps::Wrapper lasting_wrapper = nullptr;
thread_local Traps::Listener* armed = nullptr;

template <size_t kIndex, typename... Arguments>
PyObject* trapped_method(PyObject* self, Arguments... arguments) {
  if (!Traps::notify([&](Traps::Listener& listener) { listener.on_raw_access(kTrapped[kIndex], self); }))
    return nullptr;
  const auto original = [&] { return method_traps[kIndex].call(self, arguments...); };
  return lasting_wrapper ? lasting_wrapper(kTrapped[kIndex], self, original) : original();
}

template <size_t... kIndices>
void install_all(std::index_sequence<kIndices...>) {
  static const py::handle tensor_class = object_named("torch._C", "TensorBase");
  (method_traps[kIndices].install(tensor_class, kTrapped[kIndices], trapped_method<kIndices, PyObject*>,
                                  trapped_method<kIndices, PyObject*, PyObject*>),
   ...);
}

void set_tensor_traps(bool are_set) {
  if (are_set) return install_all(std::make_index_sequence<kTrapped.size()>());
  for (const MethodTrap& trap : method_traps) trap.remove();
}

// One callback is the first to hear of a collection's start, and the other the last to hear of its end.
void set_collection_traps(bool are_set) {
  const auto callback_for = [](std::string_view phase) {
    return py::cpp_function([phase](const py::handle& now, const py::handle&) {
             if (armed && text_of(now.ptr()) == phase) armed->on_collection(phase == "start");
           })
        .release();
  };
  static const py::handle first = callback_for("start");
  static const py::handle last = callback_for("stop");
  static PyObject* const callbacks = object_named("gc", "callbacks");
  if (are_set) {
    if (PyList_Insert(callbacks, 0, first.ptr()) != 0 || PyList_Append(callbacks, last.ptr()) != 0) clear_error();
    return;
  }
  for (Py_ssize_t i = PyList_GET_SIZE(callbacks); i-- > 0;) {
    const py::handle callback = PyList_GET_ITEM(callbacks, i);
    if (callback.is(first) || callback.is(last)) PySequence_DelItem(callbacks, i);
  }
}

void set_all_traps(bool are_set) {
  if (!lasting_wrapper) set_tensor_traps(are_set);
  set_stand_ins(are_set);
  set_builtin_traps(are_set);
  set_slot_traps(are_set);
  set_module_table_trap(are_set);
  set_collection_traps(are_set);
}

template <typename Predicate>
void disarm_threads(Predicate is_done) {
  if (std::erase_if(armed_threads, is_done) > 0 && armed_threads.empty()) set_all_traps(false);
}

void disarm_threads_left_by_forks() {
  static bool is_registered = false;
  if (std::exchange(is_registered, true)) return;
  const py::cpp_function in_child([] { disarm_threads(is_left_behind); });
  py::module_::import("os").attr("register_at_fork")(py::arg("after_in_child") = in_child);
}

}  // namespace

Traps::Traps(Listener& listener) {
  disarm_threads_left_by_forks();
  const CollectorPause no_other_thread_runs;
  if (armed_threads.empty()) set_all_traps(true);
  armed_threads.push_back(current_thread());
  armed = &listener;
}

Traps::~Traps() {
  armed = nullptr;
  disarm_threads([](ThreadId thread) { return thread == current_thread(); });
}

void Traps::wrap_for_good(Wrapper wrapper) {
  if (!std::exchange(lasting_wrapper, wrapper) && armed_threads.empty()) set_tensor_traps(true);
}

bool Traps::notify(c10::function_ref<void(Listener&)> report) noexcept {
  if (!armed || !armed->is_listening()) return true;
  // As in one of Python's own hooks, nothing that the listener does is reported in turn.
  PyThreadState* thread = PyThreadState_Get();
  if (thread->tracing) return true;
  PyThreadState_EnterTracing(thread);
  bool goes_on = true;
  try {
    report(*armed);
  } catch (py::error_already_set& error) {
    armed->on_unguardable({std::string("tracing failed with ") + Py_TYPE(error.value().ptr())->tp_name, "", {}});
    goes_on = !is_interrupt(error);
    if (!goes_on) error.restore();
  } catch (const std::exception& error) {
    armed->on_unguardable({std::string("tracing failed: ") + error.what(), "", {}});
  }
  PyThreadState_LeaveTracing(thread);
  return goes_on;
}

}  // namespace respool
