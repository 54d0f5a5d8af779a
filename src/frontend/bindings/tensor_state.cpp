#include "frontend/bindings/tensor_state.h"

#include <pybind11/stl.h>

#include "engine/aten/tensors.h"
#include "engine/weights/paged_storage.h"
#include "frontend/cpython/object_kind.h"
#include "frontend/cpython/translated.h"

namespace respool {
namespace {

// A tensor's storage, and which part of that the tensor views in what way.
struct TensorView {
  at::Tensor alias;
  bool requires_grad;

  static TensorView of(const at::Tensor& tensor) { return {tensor.variable_data(), tensor.requires_grad()}; }

  bool fits(const at::Tensor& tensor) const { return tensor.requires_grad() == requires_grad && is_like(tensor); }
  bool equals(const TensorView& other) const { return other.requires_grad == requires_grad && is_like(other.alias); }

  bool is_like(const at::Tensor& tensor) const {
    return !unsupported_kind(tensor) && tensor.storage().is_alias_of(alias.storage()) &&
           tensor.storage_offset() == alias.storage_offset() && tensor.sizes() == alias.sizes() &&
           tensor.strides() == alias.strides() && tensor.dtype() == alias.dtype();
  }

  void give_to(const at::Tensor& tensor) const {
    const c10::InferenceMode mode(tensor.is_inference());
    const bool is_leaf = tensor.is_leaf();
    if (is_leaf) tensor.set_requires_grad(false);  // or it could not take integers
    tensor.set_data(alias);
    if (is_leaf) tensor.set_requires_grad(requires_grad);
  }
};

template <typename Function>
auto on_tensor(Function function) {
  return [function](const py::handle& tensor) { return translated([&] { return function(checked_tensor(tensor)); }); };
}

}  // namespace

void add_tensor_state(py::module_ module) {
  py::class_<TensorView>(module, "TensorView", py::module_local())
      .def(py::init(on_tensor(&TensorView::of)))
      .def("equals", &TensorView::equals)
      .def("fits", [](const TensorView& self, const py::handle& tensor) { return self.fits(checked_tensor(tensor)); })
      .def("give_to", [](const TensorView& self, const py::handle& tensor) {
        translated([&] { self.give_to(checked_tensor(tensor)); });
      });
  module.def("is_dense", on_tensor([](const at::Tensor& tensor) { return !unsupported_kind(tensor); }));
  module.def("is_paged", on_tensor([](const at::Tensor& tensor) { return is_paged(tensor); }));
  module.def("storage_id", on_tensor([](const at::Tensor& tensor) {
               return reinterpret_cast<uintptr_t>(tensor.storage().unsafeGetStorageImpl());
             }));
  module.def("bytes_under", on_tensor([](const at::Tensor& tensor) {
               return wrap(bytes_of(tensor.storage(), 0, static_cast<int64_t>(tensor.storage().nbytes())));
             }));
  // Asking for `__dict__` would make one.
  module.def("attributes_of", [](const py::handle& object) {
    PyObject* attributes = dict_of(object.ptr());
    return attributes ? borrowed(attributes) : py::none();
  });
}

}  // namespace respool
