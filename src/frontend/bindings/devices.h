#pragma once

#include <c10/util/FunctionRef.h>

#include "frontend/region/session.h"

namespace respool {

// Adds the class `DeviceAudit`, and the submodule `devices`, whose functions save, replace and restore the default.
void add_devices(py::module_& module);

// Makes a call of an accelerated module or function as its session asks: audited, with no default device, or as it is.
py::object call_with_device_rules(const Session& session, bool is_root, c10::function_ref<py::object()> call);

}  // namespace respool
