#include "kernels/cuda/prefetch.h"

#include <algorithm>
#include <map>
#include <set>

#include "kernels/space.h"

namespace respool {
namespace {

// Further ahead, rows leave an H100's L2 cache before they are used.
constexpr int64_t kBytesAheadOfBlock = 2 << 20;
constexpr int64_t kBytesAheadOfCluster = 6 << 20;

// On an H100, rows of 1,536 elements lose 2%. A kernel with a second large input gains nothing.
constexpr int64_t kShortestRow = 2048;     // elements
constexpr int64_t kLeastInput = 16 << 20;  // bytes; less is likely to be in the cache already
constexpr int64_t kTimesTheOtherInputs = 4;

constexpr int64_t kGranule = 16;  // bytes, of which the instruction's address and size are multiples

std::optional<Prefetch> prefetch_of(const Kernel& staged, std::span<const Buffer> buffers, size_t node,
                                    int64_t bytes_ahead) {
  const auto can_prefetch = [](const Kernel& stage) { return stage.reduction.gpu.has_bulk_prefetch(); };
  if (std::ranges::none_of(staged.stages, can_prefetch)) return std::nullopt;
  const Kernel& first = staged.stages[0];
  const Access& load = first.nodes[node].access;
  const Dims dense = contiguous_strides(first.sizes);
  for (size_t d = 0; d < dense.size(); ++d) {
    if (first.sizes[d] > 1 && load.strides[d] != dense[d]) return std::nullopt;
  }
  const int64_t row_bytes = first.numel() / staged.numel() * size_of(load.dtype);
  const int64_t rows_ahead = bytes_ahead / row_bytes;
  const bool is_aligned = buffers[load.buffer].alignment >= kGranule && row_bytes % kGranule == 0 &&
                          load.offset * size_of(load.dtype) % kGranule == 0;
  if (!is_aligned || rows_ahead == 0 || rows_ahead >= staged.numel()) return std::nullopt;
  return Prefetch{node, row_bytes, rows_ahead};
}

// What is read of each buffer that no earlier stage has written.
std::map<BufferId, int64_t> input_bytes(const Kernel& staged) {
  std::map<BufferId, int64_t> bytes;
  std::set<BufferId> written;
  for (const Kernel& stage : staged.stages) {
    for (const Access& load : stage.loads()) {
      if (written.contains(load.buffer)) continue;
      bytes[load.buffer] = std::max(bytes[load.buffer], bytes_touched(stage.sizes, load));
    }
    for (BufferId buffer : stage.writes()) written.insert(buffer);
  }
  return bytes;
}

}  // namespace

std::optional<Prefetch> block_prefetch(const Kernel& staged, std::span<const Buffer> buffers) {
  const Kernel& first = staged.stages[0];
  const int64_t length = first.numel() / staged.numel();
  if (length < kShortestRow || length > kLongestSharedRow) return std::nullopt;
  int64_t all_inputs = 0;
  for (const auto& [buffer, bytes] : input_bytes(staged)) all_inputs += bytes;
  for (size_t n = 0; n < first.nodes.size(); ++n) {
    if (first.nodes[n].code != Opcode::Load) continue;
    const int64_t bytes = bytes_touched(first.sizes, first.nodes[n].access);
    if (bytes >= kLeastInput && bytes >= kTimesTheOtherInputs * (all_inputs - bytes)) {
      return prefetch_of(staged, buffers, n, kBytesAheadOfBlock);
    }
  }
  return std::nullopt;
}

std::optional<Prefetch> cluster_prefetch(const Kernel& staged, std::span<const Buffer> buffers) {
  return prefetch_of(staged, buffers, 0, kBytesAheadOfCluster);
}

}  // namespace respool
