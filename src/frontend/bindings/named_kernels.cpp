#include "frontend/bindings/named_kernels.h"

#include <c10/core/InferenceMode.h>
#include <c10/util/hash.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>

#include <algorithm>

#include "base/lru_cache.h"
#include "dispatch/registry.h"
#include "engine/aten/modes.h"
#include "engine/aten/recording_pause.h"
#include "engine/aten/tensors.h"
#include "engine/record/recorder.h"
#include "engine/replay/native_kernel.h"
#include "engine/replay/replayer.h"
#include "engine/weights/paged_storage.h"
#include "frontend/cpython/errors.h"
#include "frontend/cpython/torch_objects.h"
#include "frontend/guards/arguments.h"

namespace respool {
namespace {

constexpr size_t kUsualWords = 128;

// What has been decided for one signature.
struct Route {
  std::optional<Offer> offer;
  NativeKernel native;
};

struct SignatureHash {
  size_t operator()(const Signature& signature) const { return c10::get_hash(signature.words); }
};

// The GIL guards this.
struct State {
  LruCache<Signature, std::shared_ptr<Route>, SignatureHash> routes{kMaxNativeKernels};
  py::object on_choice;   // (kernel, family, precision)
  py::object on_problem;  // (kernel, why it has no native plan)
  py::object on_trial;    // (implementation, precision, arguments): None if it declines, or whether it met the class
};

State& state() {
  static auto* const shared = new State;  // holds Python objects, so it must not be destroyed at exit
  return *shared;
}

bool is_plain_tensor(PyObject* object) {
  static const PyTypeObject* const parameter = type_named("torch.nn", "Parameter");
  return (is_exactly_tensor(object) || Py_TYPE(object) == parameter) && !unsupported_kind(tensor_of(object)) &&
         !is_paged(tensor_of(object));
}

// A default device does not count, since no definition makes a tensor from nothing.
bool is_under_a_mode() {
  static const PyTypeObject* const default_device = type_named("torch.utils._device", "DeviceContext");
  return blocking_mode() ||
         std::ranges::any_of(function_modes(), [](PyObject* mode) { return Py_TYPE(mode) != default_device; });
}

// False if an argument is one that a signature does not describe in full, or if the devices differ.
bool flatten(const py::tuple& arguments, FlatArguments& call) {
  for (const py::handle argument : arguments) {
    if (is_plain_tensor(argument.ptr())) {
      call.add_layout(argument.ptr());
      if (tensor_of(argument.ptr()).device() != tensor_of(call.tensors[0]).device()) return false;
    } else if (!call.tensors.empty() && is_value(argument.ptr())) {
      call.add(argument.ptr());
    } else {
      return false;
    }
  }
  call.finish();
  return true;
}

Demand demand_of_call(const FlatArguments& call) {
  std::vector<at::Tensor> tensors(call.tensors.size());
  std::ranges::transform(call.tensors, tensors.begin(), tensor_of);
  return demand_of(tensors);
}

std::shared_ptr<Route> route_of(const Signature& signature) {
  const std::shared_ptr<Route>* known = state().routes.find(signature);
  return known ? *known : state().routes.put(signature, std::make_shared<Route>());
}

// These calls happen once, so a model that is being recorded must not take them for its own.
template <typename... Arguments>
py::object call_hook(const py::object& hook, const Arguments&... arguments) {
  const RecordingPause pause;
  return hook(arguments...);
}

void announce(int kernel, Family family) {
  const Precision precision = thread_policy().precision;
  if (!Registry::global().is_first_choice(kernel, family, precision)) return;
  call_hook(state().on_choice, kernel, family, static_cast<int>(precision));
}

// The first offer that stands. A registered implementation has to show on this call that it meets the class.
// Nothing if that cannot be tried now.
std::optional<Offer> choose(int kernel, const Demand& demand, const Route& route, const py::tuple& arguments) {
  const Precision precision = thread_policy().precision;
  for (const Offer& offer : Registry::global().offers(kernel, demand, thread_policy())) {
    if (offer.implementation < 0) {
      if (offer.family == kNative && route.native.problem()) continue;
      return offer;
    }
    if (Replayer::caller_is_capturing(device_of(tensor_of(arguments[0].ptr()).device()))) break;
    const py::object met = call_hook(state().on_trial, offer.implementation, static_cast<int>(precision), arguments);
    if (met.is_none()) continue;
    if (met.cast<bool>()) return offer;
    Registry::global().demote(offer.implementation, demand.processor, precision);
  }
  return std::nullopt;
}

py::object run_native(Route& route, const FlatArguments& call, bool in_place, const py::handle& definition,
                      const py::tuple& arguments) {
  const auto define = [&] {
    const py::gil_scoped_acquire gil;
    return at::Tensor(tensor_of(owned(PyObject_Call(definition.ptr(), arguments.ptr(), nullptr)).ptr()));
  };
  at::Tensor result;
  {
    const py::gil_scoped_release unlocked;
    result = route.native.run(call.inputs, define);
  }
  if (!in_place) return wrap(result);
  c10::TensorImpl* written = tensor_of(call.tensors[0]).unsafeGetTensorImpl();
  if (!written->is_inference()) written->bump_version();
  return borrowed(call.tensors[0]);
}

// Returns the result, or what Python has to run: None for the definition, or the number of an implementation.
py::object dispatch(int kernel, bool in_place, const py::handle& definition, const py::tuple& arguments) {
  FlatArguments call;
  call.signature.words.reserve(kUsualWords);
  call.signature.words.insert(call.signature.words.end(), {kernel, in_place});
  append_modes(call.signature.words);
  if (is_under_a_mode() || !flatten(arguments, call)) {
    announce(kernel, Registry::global().offers(kernel, {.intercepted = true}, thread_policy())[0].family);
    return py::none();
  }

  const std::shared_ptr<Route> route = route_of(call.signature);
  if (route->offer == Offer{kNative} && route->native.problem()) {
    route->offer.reset();
    call_hook(state().on_problem, kernel, *route->native.problem());
  }
  std::optional<Offer> offer = route->offer;
  if (!offer) {
    route->offer = offer = choose(kernel, demand_of_call(call), *route, arguments);
    if (!offer) return py::none();
    announce(kernel, offer->family);
  }
  if (offer->implementation >= 0) return py::int_(offer->implementation);
  // A model's own plan fuses the definition's ops with their neighbours.
  if (offer->family == kPytorch || Recorder::is_recording()) return py::none();
  return run_native(*route, call, in_place, definition, arguments);
}

// True if only the holder can reach its tensor's memory, and the tensor is what a new result would be.
// A model's plan reuses memory by itself, and must not depend on who holds what.
bool can_overwrite(const py::list& holder) {
  PyObject* object = holder.size() == 1 ? PyList_GET_ITEM(holder.ptr(), 0) : Py_None;
  if (Py_REFCNT(object) != 1 || !is_exactly_tensor(object) || Recorder::is_recording() || is_under_a_mode()) {
    return false;
  }
  const at::Tensor& tensor = tensor_of(object);
  if (unsupported_kind(tensor) || tensor.use_count() != 1 || tensor.requires_grad() ||
      tensor.is_inference() != c10::InferenceMode::is_enabled() || !tensor.is_non_overlapping_and_dense()) {
    return false;
  }
  const bool has_base = tensor.is_view();  // as the result of a Linear has
  const c10::Storage& storage = tensor.storage();
  return (!has_base || tensor._base().use_count() == 1) && storage.use_count() == (has_base ? 2U : 1U) &&
         storage.resizable() && storage.nbytes() == tensor.nbytes();
}

void add_implementation(int kernel, Family family, int implementation, int precision,
                        const std::vector<py::object>& types, std::optional<int> capability, bool hip,
                        std::vector<int> approximate_on) {
  DTypeSet dtypes = 0;
  for (const py::object& type : types) dtypes |= bit_of(dtype_of(reinterpret_cast<THPDtype*>(type.ptr())->scalar_type));
  Registry::global().add(kernel, {family, implementation},
                         {static_cast<Precision>(precision), dtypes, capability, hip, std::move(approximate_on)});
}

// The newest route's native plan, for tests and benchmarks.
py::object describe_last() {
  const std::shared_ptr<Route>* last = state().routes.newest();
  const std::shared_ptr<Route> route = last ? *last : nullptr;
  const Program* program = route ? route->native.program() : nullptr;
  if (!program) return py::none();
  const std::vector<Step>& steps = program->plan().steps;
  py::dict description;
  description["replays"] = route->native.replays();
  description["steps"] = steps.size();
  description["fused"] = std::ranges::count_if(steps, [](const Step& step) { return step.kernel.has_value(); });
  return description;
}

}  // namespace

void add_named_kernels(py::module_ module) {
  py::enum_<Precision>(module, "Precision", py::module_local())
      .value("exact", Precision::Exact)
      .value("strict", Precision::Strict)
      .value("fast", Precision::Fast);
  module.def("set_hooks", [](py::object on_choice, py::object on_problem, py::object on_trial) {
    state().on_choice = std::move(on_choice);
    state().on_problem = std::move(on_problem);
    state().on_trial = std::move(on_trial);
  });
  module.def("dispatch", [](int kernel, bool in_place, py::handle definition, const py::tuple& arguments) {
    try {
      return dispatch(kernel, in_place, definition, arguments);
    } catch (...) {
      raise_in_python(std::current_exception());
      throw py::error_already_set();
    }
  });
  module.def("can_overwrite", &can_overwrite);
  module.def("add_implementation", &add_implementation);
  module.def("get_policy",
             [] { return std::pair(static_cast<int>(thread_policy().precision), thread_policy().families); });
  module.def("set_policy", [](int precision, std::vector<Family> families) {
    thread_policy() = {static_cast<Precision>(precision), std::move(families)};
  });
  module.def("describe_last", &describe_last);
  module.def("forget_plans", [] {
    state().routes.clear();
    NativeKernel::reset_patience();
  });
}

}  // namespace respool
