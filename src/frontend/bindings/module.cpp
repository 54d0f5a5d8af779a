#include <pybind11/stl.h>

#include "base/background.h"
#include "cuda/driver.h"
#include "cuda/kernel_cache.h"
#include "cuda/nvrtc.h"
#include "engine/aten/errors.h"
#include "engine/aten/modes.h"
#include "engine/aten/recording_pause.h"
#include "engine/aten/vouched_ops.h"
#include "engine/record/recorder.h"
#include "frontend/bindings/devices.h"
#include "frontend/bindings/entry.h"
#include "frontend/bindings/named_kernels.h"
#include "frontend/bindings/profiling.h"
#include "frontend/bindings/synchronization.h"
#include "frontend/bindings/weights.h"
#include "frontend/budget/model_budget.h"
#include "frontend/cpython/errors.h"
#include "frontend/cpython/traps.h"
#include "frontend/region/region.h"
#include "frontend/region/session.h"
#include "frontend/trace/executed_code.h"

namespace respool {
namespace {

py::dict cuda_status() {
  py::dict status;
  status["kernel_cache"] = cuda::kernel_cache_folder().string();
  status["driver"] = false;
  status["nvrtc"] = py::none();
  status["problem"] = py::none();
  const auto attempt = [&](auto probe) {
    try {
      probe();
    } catch (const cuda::Error& error) {
      status["problem"] = error.what();
    }
  };
  attempt([&] { status["nvrtc"] = cuda::compiler_version(); });
  attempt([&] {
    cuda::require_driver();
    status["driver"] = true;
  });
  return status;
}

std::shared_ptr<Session> make_session(py::object keys, py::object install_entries, py::object is_alone,
                                      py::object on_fallback, std::optional<int> precision) {
  auto session = std::make_shared<Session>();
  session->keys = std::move(keys);
  session->install_entries = std::move(install_entries);
  session->is_alone = std::move(is_alone);
  session->on_fallback = std::move(on_fallback);
  if (precision) session->precision = static_cast<Precision>(*precision);
  return session;
}

}  // namespace
}  // namespace respool

PYBIND11_MODULE(_engine, module) {
  using namespace respool;
  py::class_<Session, std::shared_ptr<Session>>(module, "Session", py::module_local())
      .def(py::init(&make_session))
      .def_readonly("calls", &Session::calls)
      .def_readonly("replayed_calls", &Session::replayed_calls)
      .def_readonly("last_share", &Session::last_share)
      .def_readwrite("background", &Session::background)
      .def_readwrite("on_gradients", &Session::on_gradients)
      .def_readwrite("audit", &Session::audit)
      .def_readwrite("is_device_explicit", &Session::is_device_explicit)
      .def_readwrite("budget", &Session::budget);
  add_budget_type(module);
  translate_op_error = translate_python_error;
  handle_signals = handle_python_signals;
  keep_synchronization_out_of_captures();
  py::module_::import("atexit").attr("register")(
      py::cpp_function(&stop_background_work, py::call_guard<py::gil_scoped_release>()));
  // Before the fork's own handler, which would wait with the GIL.
  py::module_::import("os").attr("register_at_fork")(
      py::arg("before") = py::cpp_function(&pause_background_work, py::call_guard<py::gil_scoped_release>()),
      py::arg("after_in_parent") = py::cpp_function(&resume_background_work));
  add_entry_type(module);
  add_named_kernels(module.def_submodule("kernels"));
  add_profiling(module.def_submodule("profiling"));
  add_weight_types(module);
  add_devices(module);
  module.def("set_library_folders", &set_library_folders);
  module.def_submodule("calls")
      .def("is_in_call", &Region::is_in_call)
      .def("is_under_an_observer", [] { return blocking_mode() != nullptr; })
      .def("is_taking_ops", &Recorder::is_taking_ops)
      .def("refuse", &Recorder::refuse_on_thread)
      .def("is_mock", &Recorder::is_mocking)
      .def("unwatched", [](const py::object& function) {
        const RecordingPause pause;
        return function();
      });
  module.def("stand_in_for", &stand_in_for);
  module.def("vouch_for", &vouch_for);
  module.def("self_test", &Recorder::self_test);
  module.def("cuda_status", &cuda_status);
}
