#include "bindings/raw_access.h"

#include <torch/csrc/Storage.h>

#include <list>

#include "bindings/method_trap.h"
#include "bindings/python_errors.h"
#include "bindings/torch_objects.h"
#include "bindings/traps.h"
#include "engine/adoption.h"
#include "engine/paged_storage.h"

namespace respool {
namespace {

struct RawHolds {
  int scopes = 0;
  std::list<Exposure> exposures;
};
thread_local RawHolds raw_holds;

// Nobody knows what is done with a pointer, so it counts as a write.
PyObject* with_pointer(const c10::Storage& storage, c10::function_ref<PyObject*()> original) {
  if (raw_holds.scopes > 0) {
    raw_holds.exposures.emplace_back(storage, true);
    return original();
  }
  const Exposure exposure(storage, Exposure::InPlace{});
  return original();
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
    if (method.ends_with("data_ptr")) return with_pointer(storage, original);
    // An array can be written at any later time.
    if (method == "numpy" && storage.device().is_cpu()) take_out_of_budget(*storage.unsafeGetStorageImpl());
    if (method != "tolist") return original();
    const Exposure exposure(storage, false);
    return original();
  });
}

struct StorageMethod {
  const char* name;
  bool writes;
  MethodTrap trap{};
};
std::array<StorageMethod, 5> storage_methods = {
    {{"data_ptr", true}, {"copy_", true}, {"fill_", true}, {"_set_from_file", true}, {"_write_file", false}}};

bool is_paged_storage(PyObject* object) {
  return THPStorage_Check(object) && THPStorage_Unpack(object) &&
         is_paged(*THPStorage_Unpack(object).unsafeGetStorageImpl());
}

template <size_t kIndex, typename... Keywords>
PyObject* call_storage_method(PyObject* self, PyObject* arguments, Keywords... keywords) {
  const StorageMethod& method = storage_methods[kIndex];
  const auto original = [&] { return method.trap.call(self, arguments, keywords...); };
  return raising_in_python([&] {
    if (kIndex == 0 && is_paged_storage(self)) return with_pointer(THPStorage_Unpack(self), original);
    std::list<Exposure> exposures;
    if (is_paged_storage(self)) exposures.emplace_back(THPStorage_Unpack(self), method.writes);
    PyObject* source = arguments && PyTuple_Check(arguments) && PyTuple_GET_SIZE(arguments) > 0
                           ? PyTuple_GET_ITEM(arguments, 0)
                           : Py_None;
    if (is_paged_storage(source)) exposures.emplace_back(THPStorage_Unpack(source), false);
    return original();
  });
}

MethodTrap is_shared_trap;

// Torch's own ends the process if the storage is sealed.
PyObject* call_is_shared(PyObject* self, PyObject* arguments) {
  if (is_paged_storage(self) && THPStorage_Unpack(self).device().is_cpu()) Py_RETURN_FALSE;
  return is_shared_trap.call(self, arguments);
}

template <size_t... kIndices>
void trap_storage_methods(std::index_sequence<kIndices...>) {
  const py::object storage_class = py::module_::import("torch._C").attr("StorageBase");
  (storage_methods[kIndices].trap.install(storage_class, storage_methods[kIndices].name, call_storage_method<kIndices>,
                                          call_storage_method<kIndices, PyObject*>),
   ...);
  is_shared_trap.install(storage_class, "is_shared", call_is_shared, nullptr);
}

}  // namespace

void trap_raw_access() {
  static bool trapped = false;
  if (std::exchange(trapped, true)) return;
  Traps::wrap_for_good(call_tensor_method);
  trap_storage_methods(std::make_index_sequence<std::tuple_size_v<decltype(storage_methods)>>());
}

RawAccessScope::RawAccessScope() : held_before_(raw_holds.exposures.size()) { ++raw_holds.scopes; }

RawAccessScope::~RawAccessScope() {
  --raw_holds.scopes;
  while (raw_holds.exposures.size() > held_before_) raw_holds.exposures.pop_back();
}

}  // namespace respool
