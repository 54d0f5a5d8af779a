#include "frontend/cpython/torch_objects.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include "engine/aten/tensors.h"
#include "engine/weights/paged_storage.h"

namespace respool {
namespace {

c10::TensorImpl& impl_of(PyObject* tensor) { return *tensor_of(tensor).unsafeGetTensorImpl(); }

void append_storage(const c10::TensorImpl& impl, std::vector<int64_t>& key) {
  const c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
  if (!storage || impl.key_set().has(c10::DispatchKey::Python)) return;
  key.push_back(reinterpret_cast<int64_t>(storage));
  key.push_back(reinterpret_cast<int64_t>(guarded_address(*storage)));
  key.push_back(impl.storage_offset());
}

}  // namespace

// A weight under a budget comes and goes, and plans find it through what stands behind it.
const void* guarded_address(const c10::StorageImpl& storage) {
  const c10::DataPtr& data = pointer_of(storage);
  return data.get() != data.get_context() && is_paged(storage) ? data.get_context() : data.get();
}

bool is_tensor_type(PyTypeObject* type) {
  return PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

bool is_exactly_tensor(PyObject* object) { return as_object(Py_TYPE(object)) == THPVariableClass; }

bool has_plain_functions(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("__torch_function__");
  static PyObject* const disabled = object_named("torch._C", "_disabled_torch_function_impl");
  return is_exactly_tensor(tensor) || _PyType_Lookup(Py_TYPE(tensor), name) == disabled;
}

bool has_own_dispatch(PyObject* tensor) { return impl_of(tensor).is_python_dispatch(); }

PyTypeObject* size_type() {
  static PyTypeObject* const type = type_named("torch", "Size");
  return type;
}

bool is_generator_type(PyTypeObject* type) {
  return PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(THPGeneratorClass));
}

bool is_module_type(PyTypeObject* type) {
  static PyTypeObject* const module = type_named("torch.nn", "Module");
  return PyType_IsSubtype(type, module);
}

const at::Tensor& tensor_of(PyObject* tensor) { return THPVariable_Unpack(tensor); }

py::object wrap(const at::Tensor& tensor) { return owned(THPVariable_Wrap(tensor)); }

const void* storage_identity(PyObject* tensor) { return impl_of(tensor).unsafe_storage().unsafeGetStorageImpl(); }

const void* generator_identity(PyObject* generator) {
  return reinterpret_cast<THPGenerator*>(generator)->cdata.unsafeGetGeneratorImpl();
}

void append_layout(PyObject* tensor, std::vector<int64_t>& key) { append_layout(impl_of(tensor), key); }

void append_location(PyObject* tensor, std::vector<int64_t>& key) { append_storage(impl_of(tensor), key); }

void append_extras(PyObject* tensor, TensorExtras extras, std::vector<int64_t>& key) {
  c10::TensorImpl& impl = impl_of(tensor);
  if (extras.version) key.push_back(impl.is_inference() ? -1 : int64_t{impl.version_counter().current_version()});
  if (extras.grad) key.push_back(reinterpret_cast<int64_t>(impl.grad().unsafeGetTensorImpl()));
  if (extras.grad && impl.grad().defined()) {
    append_layout(*impl.grad().unsafeGetTensorImpl(), key);
    append_storage(*impl.grad().unsafeGetTensorImpl(), key);
  }
  if (extras.view) key.push_back(tensor_of(tensor).is_view() + 2 * tensor_of(tensor).is_leaf());
}

std::vector<PyObject*> function_modes() {
  using Modes = at::impl::PythonTorchFunctionTLS;
  std::vector<PyObject*> modes;
  for (int64_t i = 0; i < Modes::stack_len(); ++i) modes.push_back(Modes::get_stack_at(i)->ptr(getPyInterpreter()));
  return modes;
}

}  // namespace respool
