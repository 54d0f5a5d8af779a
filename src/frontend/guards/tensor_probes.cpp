#include "frontend/guards/tensor_probes.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <cstring>

#include "engine/aten/tensors.h"
#include "frontend/cpython/torch_objects.h"

namespace respool {
namespace {

using torch::autograd::AutogradMeta;

constexpr size_t kTensorsAhead = 8;
constexpr size_t kCacheLine = 64;

// A way to the protected fields of a TensorImpl, whose accessors are calls or ask more questions.
struct TensorFields : c10::TensorImpl {
  static const c10::Storage& storage_in(const TensorImpl& impl) { return impl.*&TensorFields::storage_; }
  static const auto& shape_in(const TensorImpl& impl) { return impl.*&TensorFields::sizes_and_strides_; }
  static int64_t offset_in(const TensorImpl& impl) { return impl.*&TensorFields::storage_offset_; }

  static uint64_t element_in(const TensorImpl& impl) {
    uint16_t dtype = 0;
    static_assert(sizeof(dtype) == sizeof(caffe2::TypeMeta));
    std::memcpy(&dtype, &(impl.*&TensorFields::data_type_), sizeof(dtype));
    const std::optional<c10::Device>& device = impl.*&TensorFields::device_opt_;
    return uint64_t{dtype} << 16 | (device ? static_cast<uint8_t>(device->index()) : 0x100);
  }

  // This pointer is private, and follows the storage. `add` makes sure of that.
  static const void* autograd_in(const TensorImpl& impl) {
    const void* autograd = nullptr;
    std::memcpy(&autograd, static_cast<const void*>(&storage_in(impl) + 1), sizeof(void*));
    return autograd;
  }
};

const AutogradMeta* as_autograd(const void* pointer) {
  return static_cast<const AutogradMeta*>(static_cast<const c10::AutogradMetaInterface*>(pointer));
}

PyObject* const* dict_slot(PyObject* object, ptrdiff_t offset) {
  return reinterpret_cast<PyObject* const*>(reinterpret_cast<const char*>(object) + offset);
}

}  // namespace

bool TensorProbes::add(PyObject* tensor) {
  const at::Tensor& handle = THPVariable_Unpack(tensor);
  const c10::TensorImpl& impl = *handle.unsafeGetTensorImpl();
  PyObject** dict = _PyObject_GetDictPtr(tensor);
  // Whether a view requires grad depends on its base.
  if (!dict || !impl.key_set().has(c10::DispatchKey::Dense) || impl.has_symbolic_sizes_strides() ||
      handle.is_nested() || handle.is_view() || !impl.has_storage() ||
      TensorFields::autograd_in(impl) != impl.autograd_meta()) {
    return false;
  }
  const auto& shape = TensorFields::shape_in(impl);
  if (shape.size() > kMaxDimensions) return false;
  Layout layout{Py_TYPE(tensor),
                reinterpret_cast<char*>(dict) - reinterpret_cast<char*>(tensor),
                impl.key_set().raw_repr(),
                TensorFields::element_in(impl),
                TensorFields::offset_in(impl),
                shape.size(),
                impl.requires_grad(),
                {},
                {}};
  std::copy_n(shape.sizes_data(), shape.size(), layout.sizes.begin());
  std::copy_n(shape.strides_data(), shape.size(), layout.strides.begin());
  const auto [entry, is_new] = layout_index_.emplace(layout, layouts_.size());
  if (is_new) layouts_.push_back(layout);
  const c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
  rows_.push_back({tensor, *dict, &impl, storage, impl.autograd_meta(), guarded_address(*storage), entry->second});
  return true;
}

void TensorProbes::sort() { std::ranges::sort(rows_, std::less(), &Row::impl); }

// A prefetch does no harm where the memory has been freed. GCC would drop a call that does nothing else.
[[gnu::always_inline]] inline void TensorProbes::prefetch(const Row& row) const {
  const Layout& layout = layouts_[row.layout];
  __builtin_prefetch(dict_slot(row.object, layout.dict_offset));
  __builtin_prefetch(&reinterpret_cast<THPVariable*>(row.object)->cdata);
  const auto* first = reinterpret_cast<const char*>(&TensorFields::storage_in(*row.impl));
  const auto* last = reinterpret_cast<const char*>(row.impl + 1) - 1;
  for (size_t at = 0; at < 3 * kCacheLine; at += kCacheLine) __builtin_prefetch(first + at);
  __builtin_prefetch(last);
  __builtin_prefetch(&pointer_of(*row.storage));
  if (const AutogradMeta* autograd = as_autograd(row.autograd)) {
    __builtin_prefetch(&autograd->requires_grad_);
    if (!layout.requires_grad) __builtin_prefetch(&autograd->grad_fn_);
  }
}

// Each pointer is compared before it is followed.
[[gnu::always_inline]] inline bool TensorProbes::holds(const Row& row) const {
  const Layout& layout = layouts_[row.layout];
  if (Py_TYPE(row.object) != layout.type || *dict_slot(row.object, layout.dict_offset) != row.dict ||
      THPVariable_Unpack(reinterpret_cast<THPVariable*>(row.object)).unsafeGetTensorImpl() != row.impl) {
    return false;
  }
  const c10::TensorImpl& impl = *row.impl;
  const auto& shape = TensorFields::shape_in(impl);
  if (TensorFields::storage_in(impl).unsafeGetStorageImpl() != row.storage ||
      TensorFields::autograd_in(impl) != row.autograd || impl.key_set().raw_repr() != layout.keys ||
      TensorFields::element_in(impl) != layout.element || TensorFields::offset_in(impl) != layout.storage_offset ||
      shape.size() != layout.rank || guarded_address(*row.storage) != row.address) {
    return false;
  }
  const int64_t* sizes = shape.sizes_data();
  const int64_t* strides = shape.strides_data();
  for (size_t d = 0; d < layout.rank; ++d) {
    if (sizes[d] != layout.sizes[d] || strides[d] != layout.strides[d]) return false;
  }
  const AutogradMeta* autograd = as_autograd(row.autograd);
  return !autograd || (!autograd->is_view_ && (autograd->requires_grad_ || autograd->grad_fn_) == layout.requires_grad);
}

bool TensorProbes::hold() const {
  const size_t count = rows_.size();
  for (size_t i = 0; i < count; ++i) {
    if (i + kTensorsAhead < count) prefetch(rows_[i + kTensorsAhead]);
    if (!holds(rows_[i])) return false;
  }
  return true;
}

}  // namespace respool
