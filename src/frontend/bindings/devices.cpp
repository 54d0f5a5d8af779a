#include "frontend/bindings/devices.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include "base/scoped.h"
#include "frontend/cpython/call_context.h"
#include "frontend/cpython/translated.h"
#include "frontend/device/default_device.h"
#include "frontend/device/device_audit.h"

namespace respool {
namespace {

// A default that the model then sets for its own parts holds.
py::object call_without_default(const Session& session, c10::function_ref<py::object()> call) {
  const SavedDefault saved;
  saved.replace(py::none());
  const Scoped suspended(CallContext::current().explicit_device_session, &session);
  const auto leave = c10::make_scope_exit([&] {
    const py::error_scope pending;
    saved.restore();
  });
  return call();
}

}  // namespace

void add_devices(py::module_& module) {
  find_factories();
  find_device_modes();
  find_compiler_hooks();
  py::class_<DeviceAudit>(module, "DeviceAudit", py::module_local())
      .def(py::init<std::vector<py::str>>())
      .def("close", &DeviceAudit::close)
      .def("rows", &DeviceAudit::rows);
  py::class_<SavedDefault>(module.def_submodule("devices"), "SavedDefault", py::module_local())
      .def(py::init<>())
      .def("replace", &SavedDefault::replace)
      .def("restore", &SavedDefault::restore);
}

py::object call_with_device_rules(const Session& session, bool is_root, c10::function_ref<py::object()> call) {
  if (session.audit && (is_root || !is_auditing())) {
    return session.audit(py::cpp_function([&] { return translated(call); }));
  }
  const bool suspends = session.is_device_explicit && CallContext::current().explicit_device_session != &session;
  return suspends ? call_without_default(session, call) : call();
}

}  // namespace respool
