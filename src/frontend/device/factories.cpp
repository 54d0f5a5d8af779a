#include "frontend/device/factories.h"

#include <ATen/PythonTorchFunctionTLS.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "frontend/cpython/call_trap.h"
#include "frontend/cpython/errors.h"
#include "frontend/cpython/torch_objects.h"
#include "frontend/device/default_device.h"
#include "frontend/device/device_audit.h"

namespace respool {
namespace {

// These and the two of torch.fft are torch's own list, to which a test holds them. They are taken from torch's C
// module, since libraries replace `torch.empty` and its kin for a while.
constexpr std::array kTakeTheDefault = {"arange",
                                        "as_tensor",
                                        "asarray",
                                        "bartlett_window",
                                        "blackman_window",
                                        "empty",
                                        "empty_permuted",
                                        "empty_quantized",
                                        "empty_strided",
                                        "eye",
                                        "full",
                                        "hamming_window",
                                        "hann_window",
                                        "kaiser_window",
                                        "linspace",
                                        "logspace",
                                        "ones",
                                        "rand",
                                        "randint",
                                        "randn",
                                        "randperm",
                                        "range",
                                        "scalar_tensor",
                                        "sparse_bsc_tensor",
                                        "sparse_bsr_tensor",
                                        "sparse_compressed_tensor",
                                        "sparse_coo_tensor",
                                        "sparse_csc_tensor",
                                        "sparse_csr_tensor",
                                        "tensor",
                                        "tril_indices",
                                        "triu_indices",
                                        "zeros"};

struct TrappedFactory {
  Factory factory;
  CallTrap trap;
  bool may_follow_a_tensor;  // and then does not choose a device
};

std::unordered_map<PyObject*, TrappedFactory> trapped_factories;
int factory_holds = 0;
// A TorchFunctionMode calls the factory that it was called for a second time.
thread_local PyObject* running_factory = nullptr;

PyObject* device_keyword() {
  static PyObject* const name = PyUnicode_InternFromString("device");
  return name;
}

bool gives_device(PyObject* const* values, PyObject* keywords) {
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    PyObject* name = PyTuple_GET_ITEM(keywords, i);
    if (name == device_keyword() || PyUnicode_CompareWithASCIIString(name, "device") == 0) return values[i] != Py_None;
  }
  return false;
}

bool has_tensor(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  return std::any_of(arguments, arguments + count + (keywords ? PyTuple_GET_SIZE(keywords) : 0),
                     [](PyObject* argument) { return is_tensor_type(Py_TYPE(argument)); });
}

// Our default lies below all of torch's function modes, as torch's own does: they see the call first, and may choose.
PyObject* device_to_add(const Factory& factory) {
  using Modes = at::impl::PythonTorchFunctionTLS;
  PyObject* device = default_device();
  if (!device || !factory.takes_default || Modes::get_disabled_state() == at::impl::ALL_DISABLED) return nullptr;
  // No mode is shown torch.range, so none would call it again.
  return Modes::stack_len() == 0 || (factory.name == "torch.range" && device_modes().empty()) ? device : nullptr;
}

PyObject* call_factory(PyObject* callable, PyObject* const* arguments, size_t count_and_flag, PyObject* keywords) {
  const auto& [factory, trap, may_follow_a_tensor] = trapped_factories.at(callable);
  const Py_ssize_t count = PyVectorcall_NARGS(count_and_flag);
  if (gives_device(arguments + count, keywords) || (may_follow_a_tensor && has_tensor(arguments, count, keywords))) {
    return trap.call(arguments, count_and_flag, keywords);
  }
  try {
    if (is_auditing() && running_factory != callable) DeviceAudit::note(factory);
  } catch (...) {
    raise_in_python(std::current_exception());
    return nullptr;
  }
  PyObject* device = device_to_add(factory);
  PyObject* outer = std::exchange(running_factory, callable);
  PyObject* result = trap.call(arguments, count_and_flag, keywords, device ? device_keyword() : nullptr, device);
  running_factory = outer;
  return result;
}

void add_factory(const py::object& callable, Factory factory, bool may_follow_a_tensor = false) {
  trapped_factories.emplace(callable.ptr(),
                            TrappedFactory{std::move(factory), CallTrap(callable, call_factory), may_follow_a_tensor});
}

}  // namespace

void find_factories() {
  const py::object torch = py::module_::import("torch");
  const py::object native = torch.attr("_C");
  const py::object functions = native.attr("_VariableFunctions");
  const std::string prefix = "torch.";
  for (const char* name : kTakeTheDefault) add_factory(functions.attr(name), {prefix + name, true});
  add_factory(native.attr("_fft").attr("fft_fftfreq"), {"torch.fft.fftfreq", true});
  add_factory(native.attr("_fft").attr("fft_rfftfreq"), {"torch.fft.rfftfreq", true});

  for (const char* name : {"from_numpy", "frombuffer", "from_file"}) {
    add_factory(functions.attr(name), {prefix + name, false});
  }
  add_factory(native.attr("_from_dlpack"), {"torch.from_dlpack", false});
  // `nested_tensor` is in torch's list, but is never shown to a mode, so torch's default does not reach it.
  add_factory(native.attr("_nested").attr("nested_tensor"), {"torch.nested.nested_tensor", false});
  add_factory(functions.attr("normal"), {"torch.normal", false}, true);
  for (const std::string type :
       {"", "BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"}) {
    add_factory(torch.attr((type + "Tensor").c_str()), {prefix + type + "Tensor", false}, true);
  }
}

void hold_factory_traps() {
  if (factory_holds++ > 0) return;
  for (auto& entry : trapped_factories) entry.second.trap.hold();
}

void release_factory_traps() {
  if (--factory_holds > 0) return;
  for (auto& entry : trapped_factories) entry.second.trap.release();
}

}  // namespace respool
