#pragma once

#include <thread>

#include "frontend/device/device_modes.h"

// respool's default device, which each thread has for itself.
namespace respool {

// Once, when the engine loads.
void find_compiler_hooks();

// The torch.device that a factory gets when it is given none, or null. Equal devices are the same object, for good.
PyObject* default_device();

// The thread's default device at one moment, whether it is ours, torch's or none.
class SavedDefault {
 public:
  SavedDefault();

  // Suspends the saved default, and makes a torch.device the new one unless it is None.
  void replace(const py::handle& device) const;
  // Puts the saved default back, whatever has been set since.
  void restore() const;

  struct Choice;
  struct State {
    const Choice* choice = nullptr;
    PyObject* compiled_call = nullptr;  // the frame for which the choice is one of torch's modes; only compared
  };

 private:
  std::thread::id thread_ = std::this_thread::get_id();
  State ours_;
  DeviceModes modes_ = device_modes();
  py::object remembered_ = remembered_device_mode();
  py::object shared_ = shared_device();
};

}  // namespace respool
