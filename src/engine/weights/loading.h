#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "weights/assignment.h"
#include "weights/reader.h"

// Loading a checkpoint into torch's tensors.
namespace respool {

// Fills in all of a slot that its tensor tells.
void describe_tensor(const at::Tensor& tensor, weights::Slot& slot);

// A meta tensor that takes a stored tensor in that form: with its own shape and dtype, as bytes, or in float32.
at::Tensor meta_like(const weights::StoredTensor& stored, weights::Form form);

// Describes a contiguous tensor that torch.load has found in a file: at `offset`, or else in the tensor's own memory.
weights::StoredTensor describe_unpickled(const weights::File& file, std::string name, const at::Tensor& tensor,
                                         std::optional<uint64_t> offset);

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
  bool for_budget = false;  // which moves what is not loaded anew
  // Read besides, in the dtypes and shapes of `meta_like`, into contiguous tensors on the CPU.
  std::vector<std::pair<weights::Source, at::Tensor>> extras;
};

// What a tensor is to become. One that stays as it is has no contents.
struct Loaded {
  at::Tensor contents;      // laid out as it is, over new storages that are shared as the old ones are
  bool is_written = false;  // into its own memory, where every alias sees them, as under load_state_dict
  bool is_rebound = false;  // the tensor is rebound to `contents`
};

// True if the stored bytes are exactly those of the tensor's whole storage.
bool is_stored_verbatim(const at::Tensor& tensor, const weights::Source& source);

// The given tensors are only read.
std::vector<Loaded> load_tensors(std::span<const at::Tensor> tensors, std::span<const weights::Slot> slots,
                                 std::span<const weights::Source> sources, const LoadOptions& options);

// Copies each pair's second tensor into its first, whose layout it has, and waits until that is done.
void write_in_place(std::span<const std::pair<at::Tensor, at::Tensor>> pairs);

// The view that `like` is of its own storage, but of this one.
at::Tensor view_like(const at::Tensor& like, const c10::Storage& storage);

// `tensor.data = contents`, but also to and from the meta device. The two must be strided, and alike in being
// inference tensors or not.
void rebind(const at::Tensor& tensor, const at::Tensor& contents);

}  // namespace respool
