#include "frontend/budget/raw_access.h"

#include <torch/csrc/Storage.h>

#include <list>

#include "engine/weights/offload.h"
#include "engine/weights/paged_storage.h"
#include "frontend/cpython/call_trap.h"
#include "frontend/cpython/errors.h"
#include "frontend/cpython/method_trap.h"
#include "frontend/cpython/torch_objects.h"
#include "frontend/cpython/traps.h"

namespace respool {
namespace {

struct RawHolds {
  int scopes = 0;
  std::list<MappedWeight> mapped_weights;
};
thread_local RawHolds raw_holds;

// Nobody knows what is done with a pointer, so it counts as a write.
PyObject* with_pointer(const c10::Storage& storage, c10::function_ref<PyObject*()> original) {
  if (raw_holds.scopes > 0) {
    const auto weight = paged_weight(*storage.unsafeGetStorageImpl());
    if (weight && storage.device().is_cpu()) weight->share();  // it may be kept for later calls
    raw_holds.mapped_weights.emplace_back(storage, true);
    return original();
  }
  const MappedWeight exposure(storage, MappedWeight::InPlace{});
  return original();
}

// For another library's array, which can be read and written at any later time.
PyObject* with_lasting_pointer(const c10::Storage& storage, c10::function_ref<PyObject*()> original) {
  if (!storage.device().is_cpu()) take_out_for_good(*storage.unsafeGetStorageImpl());
  const MappedWeight exposure(storage, MappedWeight::InPlace{});
  return original();
}

// Torch describes a tensor to CuPy and Numba in Python, with `data_ptr`.
bool is_describing_cuda_array() {
  PyFrameObject* frame = PyEval_GetFrame();
  if (!frame) return false;
  const py::object code = owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  return text_of(reinterpret_cast<PyCodeObject*>(code.ptr())->co_name) == "__cuda_array_interface__";
}

template <typename Body>
PyObject* raising_in_python(Body&& body) noexcept {
  try {
    return body();
  } catch (...) {
    raise_in_python(std::current_exception());
    return nullptr;
  }
}

PyObject* call_tensor_method(std::string_view method, PyObject* tensor, c10::function_ref<PyObject*()> original) {
  if (!is_paged(tensor_of(tensor))) return original();
  return raising_in_python([&] {
    const c10::Storage& storage = tensor_of(tensor).storage();
    if (method.ends_with("data_ptr")) {
      return is_describing_cuda_array() ? with_lasting_pointer(storage, original) : with_pointer(storage, original);
    }
    if (method == "numpy" && storage.device().is_cpu()) return with_lasting_pointer(storage, original);
    if (method != "tolist") return original();
    const MappedWeight exposure(storage, false);
    return original();
  });
}

// What a method does with the memory of its own tensor or storage. It only reads that of its arguments.
enum class RawUse : uint8_t { Reads, Writes, Points, Replaces };

struct RawMethod {
  const char* type;  // in torch._C
  const char* name;
  RawUse use;
  MethodTrap trap{};
};
std::array raw_methods = std::to_array<RawMethod>({
    {"StorageBase", "data_ptr", RawUse::Points},
    {"StorageBase", "_write_file", RawUse::Reads},
    {"StorageBase", "copy_", RawUse::Writes},
    {"StorageBase", "fill_", RawUse::Writes},
    {"StorageBase", "_byteswap", RawUse::Writes},
    {"StorageBase", "_set_from_file", RawUse::Writes},
    {"StorageBase", "resize_", RawUse::Replaces},
    {"StorageBase", "_share_fd_cpu_", RawUse::Replaces},
    {"StorageBase", "_share_filename_cpu_", RawUse::Replaces},
    {"StorageBase", "_share_cuda_", RawUse::Replaces},
    {"TensorBase", "apply_", RawUse::Writes},
    {"TensorBase", "map_", RawUse::Writes},
    {"TensorBase", "map2_", RawUse::Writes},
});

// Null unless the object is a paged storage, or a tensor with one.
c10::Storage paged_storage_of(PyObject* object) {
  if (is_tensor_type(Py_TYPE(object)))
    return is_paged(tensor_of(object)) ? tensor_of(object).storage() : c10::Storage();
  const c10::Storage storage = THPStorage_Check(object) ? THPStorage_Unpack(object) : c10::Storage();
  return storage && is_paged(*storage.unsafeGetStorageImpl()) ? storage : c10::Storage();
}

template <size_t kIndex, typename... Keywords>
PyObject* call_raw_method(PyObject* self, PyObject* arguments, Keywords... keywords) {
  const RawMethod& method = raw_methods[kIndex];
  const auto original = [&] { return method.trap.call(self, arguments, keywords...); };
  return raising_in_python([&] {
    std::list<MappedWeight> mapped_weights;
    if (const c10::Storage storage = paged_storage_of(self)) {
      if (method.use == RawUse::Points) return with_pointer(storage, original);
      if (method.use == RawUse::Replaces) take_out_of_budget(*storage.unsafeGetStorageImpl());
      mapped_weights.emplace_back(storage, method.use == RawUse::Writes);
    }
    for (Py_ssize_t i = 0; arguments && PyTuple_Check(arguments) && i < PyTuple_GET_SIZE(arguments); ++i) {
      if (const c10::Storage other = paged_storage_of(PyTuple_GET_ITEM(arguments, i)))
        mapped_weights.emplace_back(other, false);
    }
    return original();
  });
}

MethodTrap is_shared_trap;

// Torch's own ends the process if the storage is sealed.
PyObject* call_is_shared(PyObject* self, PyObject* arguments) {
  const c10::Storage storage = paged_storage_of(self);
  if (storage && storage.device().is_cpu()) Py_RETURN_FALSE;
  return is_shared_trap.call(self, arguments);
}

constexpr std::array kDlpackExports = {"_to_dlpack", "_to_dlpack_versioned"};
std::array<std::optional<CallTrap>, kDlpackExports.size()> dlpack_traps;

bool asks_for_copy(PyObject* const* values, PyObject* keywords) {
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    if (values[i] == Py_True && text_of(PyTuple_GET_ITEM(keywords, i)) == "copy") return true;
  }
  return false;
}

template <size_t kIndex>
PyObject* call_dlpack_export(PyObject*, PyObject* const* arguments, size_t count_and_flag, PyObject* keywords) {
  const auto original = [&] { return dlpack_traps[kIndex]->call(arguments, count_and_flag, keywords); };
  return raising_in_python([&] {
    const Py_ssize_t count = PyVectorcall_NARGS(count_and_flag);
    const c10::Storage storage = count > 0 ? paged_storage_of(arguments[0]) : c10::Storage();
    return storage && !asks_for_copy(arguments + count, keywords) ? with_lasting_pointer(storage, original)
                                                                  : original();
  });
}

template <size_t... kMethods, size_t... kExports>
void trap_in(const py::module_& torch_c, std::index_sequence<kMethods...>, std::index_sequence<kExports...>) {
  (raw_methods[kMethods].trap.install(torch_c.attr(raw_methods[kMethods].type), raw_methods[kMethods].name,
                                      call_raw_method<kMethods>, call_raw_method<kMethods, PyObject*>),
   ...);
  is_shared_trap.install(torch_c.attr("StorageBase"), "is_shared", call_is_shared, nullptr);
  (dlpack_traps[kExports].emplace(torch_c.attr(kDlpackExports[kExports]), call_dlpack_export<kExports>).hold(), ...);
}

}  // namespace

void trap_raw_access() {
  static bool trapped = false;
  if (std::exchange(trapped, true)) return;
  Traps::wrap_for_good(call_tensor_method);
  trap_in(py::module_::import("torch._C"), std::make_index_sequence<std::tuple_size_v<decltype(raw_methods)>>(),
          std::make_index_sequence<kDlpackExports.size()>());
}

RawAccessScope::RawAccessScope() : held_before_(raw_holds.mapped_weights.size()) { ++raw_holds.scopes; }

RawAccessScope::~RawAccessScope() {
  --raw_holds.scopes;
  while (raw_holds.mapped_weights.size() > held_before_) raw_holds.mapped_weights.pop_back();
}

}  // namespace respool
