#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "weights/assignment.h"
#include "weights/reader.h"

// Between a checkpoint and torch's tensors.
namespace respool {

// Fills in all of a slot that its tensor tells.
void describe_tensor(const at::Tensor& tensor, weights::Slot& slot);

// A meta tensor with its shape and dtype.
at::Tensor meta_like(const weights::StoredTensor& stored);

// What becomes of a tensor for the CPU whose stored bytes are exactly those of its storage.
enum class Verbatim : uint8_t {
  Read,
  Mapped,
  Skipped,  // it gets a storage but no values, since a budget is to read them from the file
};

struct LoadOptions {
  c10::Device device = c10::kCPU;  // for meta tensors
  bool move_all = false;           // the others go there too
  at::Tensor ring;                 // bytes on the host, pinned if that is of use
  int threads = 1;
  weights::Progress progress;
  Verbatim verbatim = Verbatim::Read;
};

// True if the stored bytes are exactly those of the tensor's whole storage.
bool is_stored_verbatim(const at::Tensor& tensor, const weights::Source& source);

// What each tensor is to become, laid out as it is and over new storages that are shared as the old ones are.
// Undefined for one that stays as it is. The given tensors are only read.
std::vector<at::Tensor> load_tensors(std::span<const at::Tensor> tensors, std::span<const weights::Slot> slots,
                                     std::span<const weights::Source> sources, const LoadOptions& options);

// The view that `like` is of its own storage, but of this one.
at::Tensor view_like(const at::Tensor& like, const c10::Storage& storage);

// `tensor.data = contents`, but also to and from the meta device. The two must be strided, and alike in being
// inference tensors or not.
void rebind(const at::Tensor& tensor, const at::Tensor& contents);

}  // namespace respool
