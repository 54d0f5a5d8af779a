#include "frontend/device/device_modes.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/PyInterpreter.h>

#include <algorithm>

#include "frontend/cpython/torch_objects.h"

namespace respool {
namespace {

struct {
  py::handle module;           // torch.utils._device
  PyTypeObject* type;          // its DeviceContext
  py::handle per_thread;       // a threading.local
  py::handle remembered_name;  // the attribute of that
} torch_default;

bool is_device_mode(PyObject* mode) { return PyObject_TypeCheck(mode, torch_default.type); }

}  // namespace

void find_device_modes() {
  torch_default = {py::module_::import("torch.utils._device").release(),
                   type_named("torch.utils._device", "DeviceContext"), object_named("torch", "_GLOBAL_DEVICE_CONTEXT"),
                   PyUnicode_InternFromString("device_context")};
}

py::object make_device_mode(const py::handle& device) { return py::handle(as_object(torch_default.type))(device); }

DeviceModes device_modes() {
  DeviceModes found;
  const std::vector<PyObject*> modes = function_modes();
  for (size_t i = 0; i < modes.size(); ++i) {
    if (is_device_mode(modes[i])) found.emplace_back(i, borrowed(modes[i]));
  }
  return found;
}

void set_device_modes(const DeviceModes& modes) {
  using Stack = at::impl::PythonTorchFunctionTLS;
  std::vector<py::object> stack;
  for (PyObject* mode : function_modes()) {
    if (!is_device_mode(mode)) stack.push_back(borrowed(mode));
  }
  for (const auto& [position, mode] : modes) {
    stack.insert(stack.begin() + static_cast<std::ptrdiff_t>(std::min(position, stack.size())), mode);
  }
  while (Stack::stack_len() > 0) Stack::pop_stack();
  for (py::object& mode : stack) {
    Stack::push_onto_stack(std::make_shared<c10::SafePyObject>(mode.release().ptr(), getPyInterpreter()));
  }
}

py::object remembered_device_mode() {
  return py::getattr(torch_default.per_thread, torch_default.remembered_name, py::handle());
}

void remember_device_mode(const py::object& mode) {
  if (mode) {
    py::setattr(torch_default.per_thread, torch_default.remembered_name, mode);
  } else if (remembered_device_mode()) {
    py::delattr(torch_default.per_thread, torch_default.remembered_name);
  }
}

py::object shared_device() { return torch_default.module.attr("CURRENT_DEVICE"); }

void set_shared_device(const py::object& device) { torch_default.module.attr("CURRENT_DEVICE") = device; }

}  // namespace respool
