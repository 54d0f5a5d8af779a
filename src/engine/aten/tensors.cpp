#include "engine/aten/tensors.h"

#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/equal.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <sys/mman.h>

#include <algorithm>

#include "engine/aten/compat.h"

namespace respool {
namespace {

struct DeviceField : c10::TensorImpl {
  static const std::optional<c10::Device>& in(const TensorImpl& impl) { return impl.*&DeviceField::device_opt_; }
};

bool is_alike(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.scalar_type() == b.scalar_type() && a.device() == b.device();
}

at::Tensor dense_bytes(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.contiguous();
  return bytes_of(dense.storage(), dense.storage_offset() * dense.element_size(), dense.numel() * dense.element_size());
}

}  // namespace

Device device_of(c10::Device device) {
  Device::Kind kind = device.is_cpu() ? Device::Kind::Cpu : Device::Kind::Other;
  if (device.is_cuda() && !at::Context::hasROCM()) kind = Device::Kind::Cuda;
  return {kind, static_cast<int8_t>(device.type()), device.index()};
}

c10::Device torch_device(Device device) { return {static_cast<c10::DeviceType>(device.native_type), device.index}; }

DType dtype_of(c10::ScalarType type) {
  switch (type) {
    case at::kBool:
      return DType::Bool;
    case at::kByte:
      return DType::U8;
    case at::kChar:
      return DType::I8;
    case at::kShort:
      return DType::I16;
    case at::kFloat8_e4m3fn:
      return DType::E4M3;
    case at::kFloat8_e5m2:
      return DType::E5M2;
    case at::kInt:
      return DType::I32;
    case at::kLong:
      return DType::I64;
    case at::kHalf:
      return DType::F16;
    case at::kBFloat16:
      return DType::BF16;
    case at::kFloat:
      return DType::F32;
    case at::kDouble:
      return DType::F64;
    default:
      return DType::Other;
  }
}

void set_type(View& view, c10::ScalarType type) {
  view.dtype = dtype_of(type);
  view.native_type = static_cast<int8_t>(type);
  view.item_size = static_cast<int8_t>(c10::elementSize(type));
}

View layout_of(const at::TensorBase& tensor) {
  View view;
  set_type(view, tensor.scalar_type());
  view.offset = tensor.storage_offset();
  view.sizes = tensor.sizes().vec();
  view.strides = tensor.strides().vec();
  return view;
}

const char* unsupported_kind(const at::TensorBase& tensor) {
  using c10::DispatchKey;
  const c10::DispatchKeySet keys = tensor.key_set();
  if (keys.has(DispatchKey::Python)) return "a tensor subclass with its own dispatch";
  if (tensor.is_nested()) return "a nested tensor";
  if (tensor.is_quantized()) return "a quantised tensor";
  if (tensor.is_meta()) return "a meta tensor";
  if (!tensor.has_storage() || tensor.layout() != at::kStrided) return "a tensor without strides, such as a sparse one";
  if (tensor.is_conj() || tensor.is_neg()) return "a lazily conjugated or negated tensor";
  constexpr c10::DispatchKeySet wrappers({DispatchKey::ZeroTensor, DispatchKey::Functionalize,
                                          DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchGradWrapper});
  return keys.has_any(wrappers) ? "a tensor of a functorch transform" : nullptr;
}

void append_layout(const c10::TensorImpl& impl, std::vector<int64_t>& key) {
  const c10::DispatchKeySet keys = impl.key_set();
  key.push_back(static_cast<int64_t>(keys.raw_repr()));
  if (impl.is_nested() || impl.has_symbolic_sizes_strides()) return;
  // A subclass could answer the usual questions with Python code.
  const std::optional<c10::Device>& place = DeviceField::in(impl);
  const int64_t device = place ? place->index() & 0xff : 0;
  key.push_back(std::ssize(impl.sizes_default()) << 32 | static_cast<int64_t>(impl.dtype().toScalarType()) << 16 |
                device << 8 | static_cast<int64_t>(impl.requires_grad()));
  for (const int64_t size : impl.sizes_default()) key.push_back(size);
  if (!keys.has(c10::DispatchKey::Dense)) return;
  for (const int64_t stride : impl.strides_default()) key.push_back(stride);
}

at::Tensor make_tensor(const c10::Storage& storage, int64_t base, const View& view) {
  const c10::ScalarType type = torch_type(view);
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type, at::kStrided, storage.device()));
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes, view.strides, base / view.item_size + view.offset);
  return tensor;
}

at::Tensor bytes_of(const c10::Storage& storage, int64_t base, int64_t count) {
  View view;
  // Whole words compare with an eighth of the scratch memory.
  const auto address = reinterpret_cast<uintptr_t>(address_of(*storage.unsafeGetStorageImpl()));
  set_type(view, (address | base | count) % 8 == 0 ? at::kLong : at::kByte);
  view.sizes = {count / view.item_size};
  view.strides = {1};
  return make_tensor(storage, base, view);
}

c10::Storage allocate(Device device, int64_t bytes) {
  if (!device.is_cpu()) return at::empty({bytes}, at::TensorOptions(torch_device(device)).dtype(at::kByte)).storage();
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), /*resizable=*/true);
  // malloc maps a block this large afresh, and faulting it in by small pages takes longer than a kernel's work.
  constexpr int64_t kAlwaysMapped = 32 << 20;
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes >= kAlwaysMapped) {
    auto* start = static_cast<char*>(storage.mutable_data());
    const uintptr_t skipped = -reinterpret_cast<uintptr_t>(start) % kHugePage;
    madvise(start + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);  // only advice, so it may fail
  }
  return storage;
}

c10::Allocator& allocator_of(Device device) { return *allocate(device, 0).allocator(); }

std::pair<c10::Storage, int64_t> allocate_like(Device device, const char* address, int64_t bytes) {
  constexpr uintptr_t kAlignmentThatMatters = 256;
  const c10::Storage memory = allocate(device, bytes + int64_t{kAlignmentThatMatters});
  const auto distance = static_cast<uintptr_t>(address - address_of(*memory.unsafeGetStorageImpl()));
  return {memory, static_cast<int64_t>(distance % kAlignmentThatMatters)};
}

c10::Storage borrow(Device device, char* address, int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), c10::DataPtr(address, torch_device(device))};
}

c10::DataPtr pointer_owned_by(std::shared_ptr<void> owner, char* address) {
  using Owner = std::shared_ptr<void>;
  return {address, new Owner(std::move(owner)), [](void* held) { delete static_cast<Owner*>(held); }, c10::kCPU};
}

bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (!is_alike(a, b)) return false;
  if (a.numel() == 0) return true;
  const at::Tensor x = dense_bytes(a);
  const at::Tensor y = dense_bytes(b);
  return x.scalar_type() == y.scalar_type() ? at::equal(x, y) : at::equal(x.view(at::kByte), y.view(at::kByte));
}

bool all_same_bits(std::span<const at::Tensor> a, std::span<const at::Tensor> b) {
  constexpr size_t kLargestJoined = 1 << 18;
  constexpr size_t kMostJoined = 64;
  if (!std::ranges::equal(a, b, is_alike)) return false;
  std::vector<at::Tensor> ours;
  std::vector<at::Tensor> theirs;
  const auto joined_agree = [&] {
    return ours.empty() || at::equal(at::cat(std::exchange(ours, {})), at::cat(std::exchange(theirs, {})));
  };
  for (size_t i = 0; i < a.size(); ++i) {
    if (a.size() == 1 || !a[i].is_cuda() || a[i].nbytes() > kLargestJoined || a[i].numel() == 0) {
      if (!same_bits(a[i], b[i])) return false;
      continue;
    }
    const bool is_full = ours.size() == kMostJoined || (!ours.empty() && ours[0].device() != a[i].device());
    if (is_full && !joined_agree()) return false;
    ours.push_back(dense_bytes(a[i]).view(at::kByte));
    theirs.push_back(dense_bytes(b[i]).view(at::kByte));
  }
  return joined_agree();
}

cuda::Stream current_stream(Device device) {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(torch_device(device));
  return static_cast<cuda::Stream>(compat::cuda_handle(stream));
}

// Torch's id for a stream that it did not make is the stream's address.
c10::Stream torch_stream(Device device, cuda::Stream stream) {
  return c10::Stream(c10::Stream::UNSAFE, torch_device(device), reinterpret_cast<c10::StreamId>(stream));
}

void synchronize(Device device) {
  if (device.is_cpu()) return;
  const c10::Device target = torch_device(device);
  c10::impl::VirtualGuardImpl(target.type()).getStream(target).synchronize();
}

}  // namespace respool
