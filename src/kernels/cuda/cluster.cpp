#include "kernels/cuda/cluster.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/cuda/math.h"

namespace respool {
namespace {

constexpr int kLargestCluster = 8;           // that every device with clusters can run
constexpr int64_t kMaxKeptBytes = 88 << 10;  // a block; with its tables, that fits the 99 KiB of the smallest
constexpr int64_t kBlocksThatFill = 512;     // a device
constexpr int64_t kResidentThreads = 1280;   // on a multiprocessor, which leaves 48 registers for each

constexpr std::string_view kClusterInstructions =
#include "embedded/cluster_instructions.cuh.inc"
    ;

constexpr std::string_view kClusterSource =
#include "embedded/cluster.cuh.inc"
    ;

// What the blocks on a multiprocessor can keep between them: 220 KiB on a Hopper, and 92 KiB on a GeForce.
int64_t resident_bytes(const Gpu& gpu) { return gpu.shared_bytes - (7 << 10); }

// For each block. Five on a multiprocessor hide each other's waits.
int64_t best_kept_bytes(const Gpu& gpu) { return resident_bytes(gpu) * 2 / 11; }

bool suits_cluster(const Reduction& order) {
  return order.gpu.has_clusters() && order.method == Reduction::Method::GroupMoments &&
         order.length > kLongestSharedRow;
}

bool is_widened_load(const Kernel& reduction) {
  const std::vector<Node>& nodes = reduction.nodes;
  return nodes[0].code == Opcode::Load &&
         (nodes.size() == 1 || (nodes.size() == 2 && nodes[1].code == Opcode::Cast && is_half(nodes[0].dtype)));
}

bool has_aligned_rows(const Kernel& reduction, const Access& load, const Buffer& buffer) {
  const auto is_aligned = [&](int64_t elements) { return elements * size_of(load.dtype) % 16 == 0; };
  return reduction.sizes.back() == reduction.reduction.length && load.strides.back() == 1 && buffer.alignment >= 16 &&
         is_aligned(load.offset) && is_aligned(reduction.sizes.back()) &&
         std::all_of(load.strides.begin(), load.strides.end() - 1, is_aligned);
}

}  // namespace

int cluster_size(const Kernel& staged, std::span<const Buffer> buffers) {
  const Kernel& first = staged.stages[0];
  if (!suits_cluster(first.reduction) || !is_widened_load(first)) return 1;
  const Access& load = first.nodes[0].access;
  const int64_t bytes = first.reduction.length * size_of(load.dtype);
  if (!has_aligned_rows(first, load, buffers[load.buffer]) || bytes > kLargestCluster * kMaxKeptBytes) return 1;
  for (size_t i = 1; i < staged.stages.size(); ++i) {
    const Kernel& stage = staged.stages[i];
    const std::vector<BufferId> writes = stage.writes();
    const bool is_scalar = stage.numel() == staged.numel() && std::ranges::count(writes, load.buffer) == 0;
    if (stage.reduction || (!is_scalar && i + 1 < staged.stages.size())) return 1;
  }
  const int64_t best = best_kept_bytes(first.reduction.gpu);
  int blocks = 2;
  while (blocks < kLargestCluster && (bytes > blocks * best || staged.numel() * blocks < kBlocksThatFill)) {
    blocks *= 2;
  }
  return blocks;
}

std::string_view cuda_cluster_instructions() { return kClusterInstructions; }

std::string_view cuda_cluster_prelude() { return kClusterSource; }

std::string cluster_reducer(const CudaLayout& layout) {
  const Kernel& first = layout.stages[0].kernel;
  return fmt::format("ClusterReducer<{}, {}, {}, {}, {}>", memory_type(first.nodes[0].dtype), first.reduction.length,
                     first.reduction.vector, layout.blocks, layout.threads());
}

int64_t cluster_shared_bytes(const CudaLayout& layout) {
  const Kernel& first = layout.stages[0].kernel;
  const int vector = first.reduction.vector;
  const int64_t of_column = divide_up(first.reduction.length, kClusterColumns * vector) * vector;  // elements
  const int64_t pairs = kClusterColumns / kWarp + of_column + 1;
  return of_column * kClusterColumns / layout.blocks * size_of(first.nodes[0].dtype) + pairs * 8;
}

int64_t cluster_residents(const CudaLayout& layout) {
  const int64_t that_fit = resident_bytes(layout.stages[0].kernel.reduction.gpu) / cluster_shared_bytes(layout);
  return std::clamp<int64_t>(that_fit, 1, kResidentThreads / layout.threads());
}

}  // namespace respool
