#include "engine/weights/loading.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <map>

#include "engine/aten/tensors.h"
#include "engine/weights/paged_storage.h"
#include "engine/weights/transfers.h"

namespace respool {
namespace {

using weights::Fate;
using weights::Form;
using weights::StoredTensor;
using Type = c10::ScalarType;

at::Tensor new_bytes(const at::Tensor& like, c10::Device device) {
  return at::empty({static_cast<int64_t>(like.storage().nbytes())}, at::TensorOptions(device).dtype(at::kByte));
}

at::Tensor old_bytes(const at::Tensor& tensor) {
  return bytes_of(tensor.storage(), 0, static_cast<int64_t>(tensor.storage().nbytes())).view(at::kByte);
}

// The model may be called on any stream next.
void wait_for(const std::vector<at::Tensor>& tensors) {
  std::map<c10::DeviceIndex, c10::Stream> streams;
  for (const at::Tensor& tensor : tensors) {
    if (const auto stream = stream_for(tensor)) streams.emplace(stream->device_index(), *stream);
  }
  for (const auto& [index, stream] : streams) {
    const c10::StreamGuard guard(stream);
    stream.synchronize();
  }
}

void run(std::span<const weights::Transfer> transfers, const LoadOptions& options, const weights::Progress& progress) {
  const std::span ring(static_cast<char*>(options.ring.data_ptr()), options.ring.nbytes());
  weights::read_tensors(transfers, ring, options.threads, progress);
}

// Tensors that were read into the same bytes must have agreed on them.
void check_overlap(const weights::Source& source, const at::Tensor& loaded, const LoadOptions& options) {
  const at::Tensor alone = at::empty(loaded.sizes(), loaded.options());
  const weights::Transfer again = transfer_to(source, alone);
  run({&again, 1}, options, [](uint64_t, uint64_t) {});
  if (!same_bits(alone, loaded)) {
    source.tensor->fail("it shares memory in the model with a tensor that is stored otherwise");
  }
}

struct Mapping {
  std::shared_ptr<char> memory;
  std::map<uint64_t, uint64_t> given;  // from the end of a range to its start

  // False if another tensor has some of these bytes, as views in a pickle do. An edit of one would reach the other.
  bool claim(const StoredTensor& stored) {
    const auto next = given.upper_bound(stored.offset);
    if (next != given.end() && next->second < stored.offset + stored.bytes) return false;
    if (stored.bytes > 0) given.emplace(stored.offset + stored.bytes, stored.offset);
    return true;
  }
};

using Mappings = std::map<const weights::File*, Mapping>;

void release_mapping(void* mapping) { delete static_cast<std::shared_ptr<char>*>(mapping); }

c10::Device device_for(const at::Tensor& tensor, const LoadOptions& options) {
  return options.move_all || tensor.is_meta() ? options.device : tensor.device();
}

// The new storage of a tensor whose values stay in the file, or none if they must be read.
c10::Storage storage_left_unread(const at::Tensor& tensor, const weights::Source& source, const LoadOptions& options,
                                 Mappings& mappings) {
  if (options.verbatim == Verbatim::Read || !device_for(tensor, options).is_cpu()) return {};
  if (!is_stored_verbatim(tensor, source)) return {};
  const StoredTensor& stored = *source.tensor;
  // Not through at::empty, which fills its memory when torch is asked to be deterministic.
  if (options.verbatim == Verbatim::Skipped) {
    return stored.file->is_held() ? allocate({}, static_cast<int64_t>(stored.bytes)) : c10::Storage();
  }
  if (stored.offset % tensor.element_size() != 0 || !mappings[stored.file].claim(stored)) return {};
  std::shared_ptr<char>& mapping = mappings[stored.file].memory;
  if (!mapping) mapping = stored.file->map();
  return {c10::Storage::use_byte_size_t(), stored.bytes,
          c10::DataPtr(mapping.get() + stored.offset, new std::shared_ptr<char>(mapping), release_mapping, c10::kCPU),
          c10::GetAllocator(c10::kCPU), /*resizable=*/true};
}

// Memory that torch's allocator did not hand out, and that NumPy or another process may see.
bool is_foreign(const c10::StorageImpl& storage) {
  const c10::DataPtr& data = pointer_of(storage);
  if (is_paged(storage) || data.get_deleter() == release_mapping) return false;
  return !storage.resizable() || data.get() != data.get_context();
}

// What is to happen to one storage of the model's.
struct Renewal {
  bool gets_values = false;
  bool keeps_values = false;  // for some view
  bool moves = false;
  bool is_aliased = false;
  bool stays = false;    // the tensors remain on it, and the new storage only stages their values
  c10::Storage storage;  // the new one
};

using Renewals = std::map<const void*, Renewal>;

// Raw pointers, as in a CUDA graph, cannot be counted. So a storage is given up only where it has to be: for another
// device, or, if no alias is known, for a mapping or a budget. An earlier mapping's file may be gone.
bool stays(const c10::StorageImpl& storage, const Renewal& renewal, const LoadOptions& options) {
  if (options.for_budget) return renewal.is_aliased;
  const bool mapping = pointer_of(storage).get_deleter() == release_mapping ||
                       (options.verbatim == Verbatim::Mapped && storage.device().is_cpu());
  return !renewal.moves && (renewal.is_aliased || !mapping);
}

Renewals plan_renewals(std::span<const at::Tensor> tensors, std::span<const weights::Slot> slots,
                       std::span<const weights::Source> sources, const LoadOptions& options) {
  Renewals renewals;
  for (size_t i = 0; i < tensors.size(); ++i) {
    Renewal& renewal = renewals[slots[i].storage];
    const Fate fate = sources[i].fate;
    renewal.gets_values |= fate == Fate::Read || fate == Fate::Shared;
    renewal.keeps_values |= fate == Fate::Kept;
    if (!slots[i].has_values) continue;
    const c10::StorageImpl& storage = *tensors[i].storage().unsafeGetStorageImpl();
    renewal.moves |=
        slots[i].role != weights::Role::Attribute && device_for(tensors[i], options) != tensors[i].device();
    renewal.is_aliased |= slots[i].is_aliased || is_foreign(storage);
    renewal.stays = stays(storage, renewal, options);
  }
  return renewals;
}

std::vector<Loaded> allocate_like(std::span<const at::Tensor> tensors, std::span<const weights::Slot> slots,
                                  std::span<const weights::Source> sources, std::span<const c10::Storage> unread,
                                  Renewals& renewals, const LoadOptions& options) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (unread[i] && sources[i].fate != Fate::Untied) renewals[slots[i].storage].storage = unread[i];
  }
  std::vector<Loaded> loaded(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& old = tensors[i];
    const Fate fate = sources[i].fate;
    Renewal& renewal = renewals[slots[i].storage];
    if (fate == Fate::Untied) {
      loaded[i].contents = view_like(old, unread[i] ? unread[i] : new_bytes(old, device_for(old, options)).storage());
      loaded[i].is_rebound = true;
      continue;
    }
    // After a move the aliases stay behind, with the new values: as after load_state_dict and `.to()`.
    loaded[i].is_written = fate == Fate::Read && (renewal.stays || renewal.is_aliased);
    loaded[i].is_rebound = !renewal.stays && (renewal.gets_values || renewal.moves) && fate != Fate::Unfilled;
    if (!loaded[i].is_written && !loaded[i].is_rebound) continue;
    if (!renewal.storage) {
      const at::Tensor bytes = new_bytes(old, device_for(old, options));
      if (renewal.keeps_values && !renewal.stays) bytes.copy_(old_bytes(old));
      renewal.storage = bytes.storage();
    }
    loaded[i].contents = view_like(old, renewal.storage);
  }
  return loaded;
}

}  // namespace

at::Tensor view_like(const at::Tensor& like, const c10::Storage& storage) {
  const c10::InferenceMode mode(like.is_inference());
  at::Tensor view = make_tensor(storage, 0, layout_of(like));
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

bool is_stored_verbatim(const at::Tensor& tensor, const weights::Source& source) {
  return source.tensor && source.tensor->is_verbatim() && !source.overlaps && is_laid_out_as(source, tensor) &&
         tensor.storage().nbytes() == source.tensor->bytes;
}

at::Tensor meta_like(const StoredTensor& stored, Form form) {
  if (form == Form::Decoded) return at::empty(stored.shape, at::TensorOptions(at::kMeta).dtype(at::kFloat));
  if (form == Form::Bytes) {
    const auto shape =
        weights::shape_in_bytes(*stored.type, stored.file_shape.empty() ? stored.shape : stored.file_shape);
    return at::empty(shape.value(), at::TensorOptions(at::kMeta).dtype(at::kByte));
  }
  const Type type = type_of(stored);
  std::vector<int64_t> shape = stored.shape;
  if (!shape.empty()) shape.back() /= element_type_of(type).bits / stored.type->bits;  // torch counts packed pairs
  return at::empty(shape, at::TensorOptions(at::kMeta).dtype(type));
}

StoredTensor describe_unpickled(const weights::File& file, std::string name, const at::Tensor& tensor,
                                std::optional<uint64_t> offset) {
  const weights::ElementType type = element_type_of(tensor.scalar_type());
  StoredTensor stored{std::move(name),      weights::element_type(type.name),
                      tensor.sizes().vec(), &file,
                      offset.value_or(0),   tensor.nbytes()};
  if (!stored.type) stored.fail("its dtype " + std::string(type.name) + " is not read");
  if (!stored.shape.empty()) stored.shape.back() *= type.bits / stored.type->bits;
  TORCH_CHECK(tensor.is_contiguous() && (offset || tensor.is_cpu()),
              "an unpickled tensor must be contiguous on the CPU");
  if (!offset) stored.memory = static_cast<const char*>(tensor.const_data_ptr());
  if (offset && (*offset > file.size() || stored.bytes > file.size() - *offset)) stored.fail("the file is truncated");
  return stored;
}

void describe_tensor(const at::Tensor& tensor, weights::Slot& slot) {
  slot.has_values = !tensor.is_meta();
  slot.storage = tensor.storage().unsafeGetStorageImpl();
  slot.type = element_type_of(tensor.scalar_type());
  slot.offset = tensor.storage_offset();
  slot.shape = tensor.sizes().vec();
  slot.strides = tensor.strides().vec();
}

std::vector<Loaded> load_tensors(std::span<const at::Tensor> tensors, std::span<const weights::Slot> slots,
                                 std::span<const weights::Source> sources, const LoadOptions& options) {
  Renewals renewals = plan_renewals(tensors, slots, sources, options);
  Mappings mappings;
  std::vector<c10::Storage> unread(tensors.size());
  for (size_t i = 0; i < unread.size(); ++i) {
    if (renewals[slots[i].storage].stays && sources[i].fate != Fate::Untied) continue;
    unread[i] = storage_left_unread(tensors[i], sources[i], options, mappings);
  }
  std::vector<Loaded> loaded = allocate_like(tensors, slots, sources, unread, renewals, options);
  std::vector<weights::Transfer> transfers;
  std::vector<at::Tensor> filled;
  for (size_t i = 0; i < loaded.size(); ++i) {
    if (!sources[i].tensor || unread[i]) continue;
    transfers.push_back(transfer_to(sources[i], loaded[i].contents));
    filled.push_back(loaded[i].contents);
  }
  for (const auto& [source, tensor] : options.extras) transfers.push_back(transfer_to(source, tensor));
  run(transfers, options, options.progress);
  for (size_t i = 0; i < loaded.size(); ++i) {
    if (sources[i].overlaps) check_overlap(sources[i], loaded[i].contents, options);
  }
  wait_for(filled);
  return loaded;
}

void write_in_place(std::span<const std::pair<at::Tensor, at::Tensor>> pairs) {
  const c10::InferenceMode mode;
  std::vector<at::Tensor> written;
  written.reserve(pairs.size());
  for (const auto& [tensor, contents] : pairs) {
    // ATen cannot copy every type of one byte.
    const Type type = tensor.element_size() == 1 ? Type::Byte : tensor.scalar_type();
    const auto plain = [&](const at::Tensor& view) {
      View layout = layout_of(view);
      set_type(layout, type);
      return make_tensor(view.storage(), 0, layout);
    };
    plain(tensor).copy_(plain(contents));
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    written.push_back(tensor);
  }
  wait_for(written);
}

void rebind(const at::Tensor& tensor, const at::Tensor& contents) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  // A gradient, a view's base and a history all hold memory where the tensor was.
  if (tensor.device() != contents.device() || tensor.is_view() || !tensor.is_leaf()) {
    const bool requires_grad = tensor.requires_grad();
    const c10::InferenceMode mode(tensor.is_inference());
    impl.set_autograd_meta(nullptr);
    if (requires_grad) impl.set_requires_grad(true);
  }
  impl.shallow_copy_from(contents.getIntrusivePtr());
  if (!impl.is_inference()) impl.bump_version();
}

}  // namespace respool
