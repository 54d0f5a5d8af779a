#pragma once

#include <cstdint>
#include <vector>

#include "frontend/cpython/python.h"

namespace c10 {
struct StorageImpl;
}  // namespace c10

namespace at {
class Tensor;
struct Generator;
}  // namespace at

// Torch's Python objects, for files that do without torch's headers.
namespace respool {

bool is_tensor_type(PyTypeObject* type);
bool is_exactly_tensor(PyObject* object);
// A tensor whose class has no `__torch_function__` of its own, as a Parameter.
bool has_plain_functions(PyObject* tensor);
// True if its class has a __torch_dispatch__, which carries out its ops.
bool has_own_dispatch(PyObject* tensor);
PyTypeObject* size_type();
bool is_generator_type(PyTypeObject* type);
bool is_module_type(PyTypeObject* type);

const at::Tensor& tensor_of(PyObject* tensor);
py::object wrap(const at::Tensor& tensor);

// What tells storages and generators apart. Null for a tensor without a storage.
const void* storage_identity(PyObject* tensor);
const void* generator_identity(PyObject* generator);

// What the guards take for the address of a storage's data. They read it nowhere else.
const void* guarded_address(const c10::StorageImpl& storage);

// Properties of tensors that change too often to guard unless the code reads them.
struct TensorExtras {
  bool version = false;
  bool grad = false;
  bool view = false;

  bool any() const { return version || grad || view; }
};

// Appends all that Python can learn about a tensor, apart from its values and where they are.
void append_layout(PyObject* tensor, std::vector<int64_t>& key);
void append_location(PyObject* tensor, std::vector<int64_t>& key);
void append_extras(PyObject* tensor, TensorExtras extras, std::vector<int64_t>& key);

// The TorchFunctionModes that are active, such as a default device.
std::vector<PyObject*> function_modes();

}  // namespace respool
