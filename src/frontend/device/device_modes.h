#pragma once

#include <utility>
#include <vector>

#include "frontend/cpython/python.h"

// Torch's own default device: the DeviceContexts among a thread's function modes, and the one of them that
// `torch.set_default_device` remembers and `torch.get_default_device` falls back on.
namespace respool {

// Each with its position on the stack, the lowest first.
using DeviceModes = std::vector<std::pair<size_t, py::object>>;

// Once, when the engine loads.
void find_device_modes();

py::object make_device_mode(const py::handle& device);
DeviceModes device_modes();
// Other modes stay, in their order.
void set_device_modes(const DeviceModes& modes);

// Null if the thread has never had one.
py::object remembered_device_mode();
void remember_device_mode(const py::object& mode);

// `torch.set_default_device` also writes a variable that all threads share, which torch.compile guards.
py::object shared_device();
void set_shared_device(const py::object& device);

}  // namespace respool
