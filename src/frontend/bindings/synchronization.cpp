#include "frontend/bindings/synchronization.h"

#include <array>
#include <optional>

#include "cuda/driver.h"
#include "frontend/cpython/call_trap.h"

namespace respool {
namespace {

constexpr std::array kSynchronizers = {"_cuda_synchronize", "_accelerator_synchronizeDevice"};

std::array<std::optional<CallTrap>, kSynchronizers.size()> synchronizer_traps;

template <size_t kIndex>
PyObject* synchronize_between_captures(PyObject*, PyObject* const* arguments, size_t count_and_flag,
                                       PyObject* keywords) {
  const auto no_captures = [] {
    const py::gil_scoped_release unlocked;
    return cuda::hold_off_captures();
  }();
  return synchronizer_traps[kIndex]->call(arguments, count_and_flag, keywords);
}

template <size_t kIndex>
void trap_synchronizer() {
  const py::object found = py::getattr(py::module_::import("torch._C"), kSynchronizers[kIndex], py::none());
  if (PyCFunction_Check(found.ptr()))
    synchronizer_traps[kIndex].emplace(found, synchronize_between_captures<kIndex>).hold();
}

}  // namespace

void keep_synchronization_out_of_captures() {
  trap_synchronizer<0>();
  trap_synchronizer<1>();
}

}  // namespace respool
