#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "cuda/driver.h"
#include "tape/tape.h"

// Conversions between torch's tensors and the tape's views.
namespace respool {

Device device_of(c10::Device device);
c10::Device torch_device(Device device);

// The view's offset is the tensor's own, and its buffer is not set.
View layout_of(const at::TensorBase& tensor);
void set_type(View& view, c10::ScalarType type);
inline c10::ScalarType torch_type(const View& view) { return static_cast<c10::ScalarType>(view.native_type); }
DType dtype_of(c10::ScalarType type);

// What kind of tensor it is ("a sparse tensor") if a storage and strides do not describe it fully, or null.
const char* unsupported_kind(const at::TensorBase& tensor);

// Appends the tensor's dispatch keys, dtype, device, sizes and strides, and whether it requires grad.
void append_layout(const c10::TensorImpl& impl, std::vector<int64_t>& key);

// `base` is the byte of the storage at which the view's buffer starts.
at::Tensor make_tensor(const c10::Storage& storage, int64_t base, const View& view);
at::Tensor bytes_of(const c10::Storage& storage, int64_t base, int64_t count);

c10::Storage allocate(Device device, int64_t bytes);
// The one that new tensors use. c10::GetAllocator does not know of one that the user has plugged in.
c10::Allocator& allocator_of(Device device);

// New memory, and the offset in it of bytes that are aligned as those at an address: libraries choose kernels by that.
std::pair<c10::Storage, int64_t> allocate_like(Device device, const char* address, int64_t bytes);

// A storage over memory that someone else owns.
c10::Storage borrow(Device device, char* address, int64_t bytes);

// Memory of the host that lasts as long as its owner.
c10::DataPtr pointer_owned_by(std::shared_ptr<void> owner, char* address);

// A storage's pointer, without torch's checks and without counting as a write to it.
inline c10::DataPtr& pointer_of(const c10::StorageImpl& storage) {
  return const_cast<c10::StorageImpl&>(storage)._mutable_data_ptr_no_checks();
}
inline char* address_of(const c10::StorageImpl& storage) { return static_cast<char*>(pointer_of(storage).get()); }

bool same_bits(const at::Tensor& a, const at::Tensor& b);
// Small tensors on a GPU share a wait for it.
bool all_same_bits(std::span<const at::Tensor> a, std::span<const at::Tensor> b);

cuda::Stream current_stream(Device device);
c10::Stream torch_stream(Device device, cuda::Stream stream);

// Synchronises this thread's current stream on the device.
void synchronize(Device device);

}  // namespace respool
