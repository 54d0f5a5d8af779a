#include "frontend/trace/builtin_rules.h"

#include "base/names.h"
#include "frontend/cpython/object_kind.h"
#include "frontend/cpython/torch_objects.h"
#include "frontend/trace/probing_calls.h"

namespace respool {
namespace {

// Methods and functions on tensors go through the dispatcher, except for these and the ones that traps.cpp covers.
bool bypasses_dispatcher(std::string_view name) {
  return is_one_of(name, {"apply_", "map_", "map2_", "record_stream", "retain_grad", "frombuffer", "from_file",
                          "asarray", "_is_view", "_use_count"});
}

// Questions about modes and the build, and switches for modes that are compared after the call.
bool is_harmless_in_torch(std::string_view name) {
  if (starts_with_one_of(name, {"_cuda_", "_accelerator_", "_xpu_", "_mps_"})) {
    return is_one_of(name,
                     {"_cuda_isCurrentStreamCapturing", "_cuda_getDeviceCount", "_cuda_getDevice", "_cuda_isInBadFork",
                      "_cuda_exchangeDevice", "_cuda_maybeExchangeDevice", "_cuda_emptyCache", "_cuda_getArchFlags",
                      "_accelerator_getAccelerator", "_xpu_getDeviceCount", "_mps_is_available"});
  }
  return starts_with_one_of(name, {"is_", "_is_", "get_", "_get_", "_has_", "_can_use_", "_set_sdp_", "set_autocast_",
                                   "autocast_", "_dispatch_has_", "_len_torch_", "_set_cudnn_", "_set_cublas_"}) ||
         is_one_of(name, {"_set_grad_enabled",
                          "_set_fwd_grad_enabled",
                          "_dispatch_tls_is_dispatch_key_included",
                          "clear_autocast_cache",
                          "_log_api_usage_once",
                          "_pop_torch_function_stack",
                          "_push_on_torch_function_stack",
                          "_infer_size",
                          "_parse_to",
                          "_disabled_torch_function_impl",
                          "_are_functorch_transforms_active",
                          "_jit_is_tracing",
                          "peek_interpreter_stack",
                          "_autograd_init",
                          "_profiler_enabled",
                          "__enter__",
                          "__exit__",
                          "__init__",
                          "__eq__",
                          "__ne__",
                          "__hash__",
                          "__int__",
                          "__index__",
                          "set_eval_frame",
                          "unwrap_if_dead",
                          "_any_output_is_alias_to_input_or_output",
                          "_peek_should_skip_torch_function",
                          "_skip_one_hop_torch_function",
                          "set_skip_guard_eval_unsafe"});
}

// Triton's settings do.
bool reads_environment(std::string_view module, std::string_view name) {
  return module.starts_with("triton._C") && name.starts_with("getenv");
}

bool is_harmless_function(std::string_view module, std::string_view name) {
  if (reads_environment(module, name)) return true;
  if (module == "builtins") return !is_one_of(name, {"print", "input", "breakpoint", "globals"});
  if (module == "sys")
    return is_one_of(name, {"intern", "exc_info", "exception", "getrecursionlimit", "is_finalizing"});
  if (module == "posix") return name == "fspath";
  if (module.starts_with("numpy")) return name != "fromfile" && module.find("random") == std::string_view::npos;
  if (is_one_of(module, {"torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"})) return true;
  // The functions behind torch.ops, whose operators the recorder sees.
  if (module.starts_with("torch._ops")) return true;
  // These leave their ops to Python while it is recorded, and the policy is one of the modes.
  if (module == "respool._engine.kernels") return true;
  if (module == "respool._engine.devices") return true;  // the default device is one of the modes
  // Signposts. A plan has their scopes, and does without their NVTX ranges.
  if (is_one_of(module, {"respool._engine.profiling", "torch._C._nvtx"})) return true;
  if (module == "respool._engine.calls") return true;  // a call that is recorded is always inside one
  // What a process group and a placement say of themselves never changes.
  if (module == "torch._C._distributed_c10d")
    return is_one_of(name, {"_resolve_process_group", "rank", "size", "name"});
  if (module == "torch._C._distributed" || name.starts_with("_DTensor_")) return true;
  if (module.starts_with("torch")) return is_harmless_in_torch(name);
  return is_one_of(
      module, {"math", "cmath", "_operator", "itertools", "_functools", "_collections", "_abc", "_sre", "_bisect",
               "_heapq", "_struct", "_warnings", "_weakref", "_typing", "_json", "_string", "_codecs", "unicodedata"});
}

// pybind11 gives a property's functions no name, but a signature. These read constants, or fill in the options that a
// collective makes for itself.
bool is_harmless_property(const char* signature) {
  std::string_view text = signature ? signature : "";
  const size_t colon = text.find(": ");
  if (colon == std::string_view::npos) return false;
  text.remove_prefix(colon + 2);
  const std::string_view owner = text.substr(0, text.find_first_of(",)"));
  return (owner.starts_with("torch._C._distributed_c10d.") && owner.ends_with("Options")) ||
         starts_with_one_of(text, {"torch._C._distributed_c10d.ProcessGroup) -> str", "torch._C._distributed.",
                                   "torch._C._CudaDeviceProperties)"});
}

bool is_harmless_method(PyObject* self, std::string_view name) {
  const bool on_class = PyType_Check(self);
  if (on_class && name == "__instancecheck__") return true;  // `type`'s own, which a metaclass hands on to
  const std::string_view type = native_base(on_class ? reinterpret_cast<PyTypeObject*>(self) : Py_TYPE(self))->tp_name;
  if (is_one_of(type, {"torch._C._VariableFunctionsClass", "torch._C.TensorBase"})) return !bypasses_dispatcher(name);
  // An autograd.Function runs its Python forward; torch's scopes change modes that are compared after the call.
  if (type == "torch._C._FunctionBase") return name == "apply";
  if (type.starts_with("torch._C.DisableTorchFunction")) return true;
  if (type.starts_with("_thread.")) return false;
  if (type.starts_with("numpy.") && is_one_of(name, {"tofile", "dump"})) return false;
  if (is_one_of(type, {"numpy.ndarray", "numpy._core._multiarray_umath._array_converter"})) return true;
  if (type.find('.') == std::string_view::npos) return name != "__subclasses__";  // one of Python's own
  if (starts_with_one_of(type, {"collections.", "itertools.", "re.", "_contextvars.", "numpy.float", "numpy.int",
                                "types.GenericAlias"}))
    return true;
  const ObjectKind kind = on_class ? ObjectKind::Opaque : kind_of(self);
  if (kind == ObjectKind::Memo) return false;  // cache_clear and cache_info
  return kind != ObjectKind::Opaque && kind != ObjectKind::Generator && kind != ObjectKind::Bytes;
}

}  // namespace

Builtin identify(PyObject* builtin) {
  const auto* function = reinterpret_cast<PyCFunctionObject*>(builtin);
  PyObject* self = function->m_self;
  const std::string_view name = function->m_ml->ml_name;
  if (self && PyModule_Check(self)) return {name, PyModule_GetName(self), nullptr};
  // pybind11 keeps a record of its own where a method has its object.
  if (!self || PyCapsule_CheckExact(self) ||
      std::string_view(Py_TYPE(self)->tp_name).find("pybind11_detail") != std::string_view::npos) {
    return {name, text_of(function->m_module), nullptr};
  }
  return {name, (PyType_Check(self) ? reinterpret_cast<PyTypeObject*>(self) : Py_TYPE(self))->tp_name, self};
}

bool reads_dispatch_keys(PyObject* builtin) {
  return PyCFunction_Check(builtin) && std::string_view(reinterpret_cast<PyCFunctionObject*>(builtin)->m_ml->ml_name) ==
                                           "_dispatch_tls_local_include_set";
}

bool passes_op_on(PyObject* builtin) {
  return PyCFunction_Check(builtin) && identify(builtin).name == "redispatch_boxed";
}

PyObject* handled_exception_getter() {
  static PyObject* const getter = object_named("sys", "exc_info");
  return getter;
}

PyObject* abc_registry_getter() {
  static PyObject* const getter = object_named("abc", "get_cache_token");
  return getter;
}

PyObject* getter_for(PyObject* builtin) {
  if (!PyCFunction_Check(builtin)) return nullptr;
  const auto [name, owner, self] = identify(builtin);
  if (reads_environment(owner, name)) return environment_getter();
  if (owner == "_abc") return abc_registry_getter();
  if (owner == "sys" && is_one_of(name, {"exc_info", "exception"})) return handled_exception_getter();
  // The modes of every call's key answer these already.
  if (is_one_of(name, {"_get_tracing_state", "is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled",
                       "get_autocast_dtype", "get_default_dtype"}))
    return nullptr;
  if (owner == "sys") return name == "getrecursionlimit" ? builtin : nullptr;
  const bool is_torchs = !self && is_one_of(owner, {"torch", "torch._C"});
  return is_torchs && starts_with_one_of(name, {"is_", "_is_", "get_", "_get_"}) ? builtin : nullptr;
}

py::object ask(const py::object& getter) {
  auto answer = py::reinterpret_steal<py::object>(PyObject_CallNoArgs(getter.ptr()));
  if (!answer) clear_error();
  if (answer && PyDict_CheckExact(answer.ptr())) answer = py::tuple(answer.attr("values")());
  return answer && is_value(answer.ptr()) ? answer : py::object();
}

bool clears_autocast_cache(PyObject* builtin) {
  return PyCFunction_Check(builtin) && identify(builtin).name == "clear_autocast_cache";
}

std::optional<FallbackReason> fallback_for_new(PyObject* made) {
  if (kind_of(made) != ObjectKind::Opaque || PyExceptionInstance_Check(made)) return std::nullopt;
  const std::string_view type = native_base(Py_TYPE(made))->tp_name;
  // Python's own types have no module in their names. Torch's are scopes, or do nothing until a method is called.
  if (type.find('.') == std::string_view::npos ||
      starts_with_one_of(type, {"torch.", "respool.", "itertools.", "operator.", "functools.", "collections.", "types.",
                                "_collections.", "_json.", "_struct.", "numpy.broadcast", "numpy.nditer",
                                "numpy._core._multiarray_umath._array_converter"})) {
    return std::nullopt;
  }
  return FallbackReason{"it makes a " + std::string(type) + ", which may read what respool cannot see",
                        "Work it out before the call, and pass the result.",
                        {}};
}

std::optional<FallbackReason> fallback_for_property(PyObject* owner, std::string_view name, PyObject* value) {
  const bool is_tensor = is_tensor_type(Py_TYPE(owner));
  // That a tensor has no base and no grad_fn is guarded.
  const bool is_unguarded = is_tensor ? is_one_of(name, {"_backward_hooks", "_post_accumulate_grad_hooks",
                                                         "retains_grad", "output_nr", "grad_dtype", "_cdata"}) ||
                                            (value != Py_None && is_one_of(name, {"grad_fn", "_grad_fn", "_base"}))
                                      : is_one_of(name, {"base", "flags", "ctypes", "__array_interface__"}) &&
                                            kind_of(owner) == ObjectKind::Bytes;
  if (!is_unguarded) return std::nullopt;
  return FallbackReason{"it reads ." + std::string(name) + (is_tensor ? " of a tensor" : " of an array"), "", {}};
}

std::optional<FallbackReason> fallback_for(PyObject* builtin) {
  if (!PyCFunction_Check(builtin)) return std::nullopt;
  const auto [name, owner, self] = identify(builtin);
  if (name.empty() && is_harmless_property(reinterpret_cast<PyCFunctionObject*>(builtin)->m_ml->ml_doc))
    return std::nullopt;
  if (self ? is_harmless_method(self, name) : is_harmless_function(owner, name)) return std::nullopt;
  if (name.empty()) return FallbackReason{"it uses a property of an extension's class", "", {}};
  const std::string called = (owner == "builtins" || owner.empty() ? "" : std::string(owner) + ".") + std::string(name);
  if (self && std::string_view(native_base(Py_TYPE(self))->tp_name).starts_with("_thread.")) {
    return FallbackReason{
        "it takes a lock", "Take the lock around the model's call, or in a small module of its own.", {}};
  }
  if (self && kind_of(self) == ObjectKind::Generator) {
    return FallbackReason{"it seeds or reads a random generator (" + called + ")", "Seed outside the model.", {}};
  }
  // Newer versions of torch call this before they switch the compiler on.
  if (name == "set_eval_frame_isolate_recompiles_id") return under_compiler();
  return FallbackReason{"it calls " + called + ", which may read or change what respool cannot see",
                        "Move the call out of the forward, or into a small module of its own.",
                        {}};
}

FallbackReason under_compiler(Site site) {
  return {"it calls code under torch.compile",
          Advice::for_program("Leave out torch.compile, or set TORCHDYNAMO_DISABLE=1."), site};
}

}  // namespace respool
