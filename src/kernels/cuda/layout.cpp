#include "kernels/cuda/layout.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <set>

#include "kernels/cuda/cluster.h"
#include "kernels/space.h"
#include "kernels/stages.h"

namespace respool {
namespace {

// Below these counts of elements a kernel is bound by latency, and gains more from threads than from wide accesses.
constexpr int64_t kWidthEightFrom = 1 << 16;
constexpr int64_t kWidthFourFrom = 1 << 13;

constexpr int64_t kSmallestTeam = 8;
constexpr int64_t kLargestTeam = 512;
constexpr int64_t kMaxUnrolledNodes = 80;
constexpr int64_t kUnitsForLargeBlocks = 1536;  // in each block of a cluster
constexpr int64_t kElementsInFlight = 16;       // for each thread, where there are rows enough to fill the device
constexpr int64_t kElementsInShortRow = 8;      // for each thread, where rows share a warp
constexpr int64_t kElementsARound = 8;          // for each thread, in a row that takes several rounds
constexpr int64_t kLongRowForOneWarp = 4096;    // elements

constexpr int64_t kSparseThreads = 1 << 16;  // too few to hide the latency of a load
// On an H100, early loads gain 1% for such rows. Longer rows, and those of a layer norm, lose 2%.
constexpr int64_t kShortestEarlyRow = 3072;
constexpr int64_t kLongestEarlyRow = 4096;
constexpr int64_t kMaxEarlyBytes = 6;  // for each element, which its thread holds in registers

bool streams(const Kernel& kernel, const Access& access) {
  return bytes_touched(kernel.sizes, access) == kernel.numel() * size_of(access.dtype);
}

int64_t wanted_vector_width(Kernel& kernel) {
  if (kernel.numel() < kWidthFourFrom) return 1;
  if (kernel.numel() < kWidthEightFrom) return 4;
  int64_t narrowest = 8;
  kernel.for_each_access([&](const Access& access) {
    if (streams(kernel, access)) narrowest = std::min(narrowest, size_of(access.dtype) * access.strides.back());
  });
  return narrowest <= 2 ? 8 : 4;
}

// The dimension along which some full-size access is contiguous while it is scattered along the innermost one.
std::optional<size_t> transposed_dim(Kernel& kernel) {
  std::optional<size_t> found;
  if (kernel.numel() < kWidthEightFrom || kernel.sizes.back() < 16) return found;
  kernel.for_each_access([&](const Access& access) {
    if (!streams(kernel, access) || access.strides.back() < 16) return;
    const auto unit = std::find(access.strides.begin(), access.strides.end(), 1);
    if (unit != access.strides.end()) found = unit - access.strides.begin();
  });
  return found;
}

// A short dimension that some full-size access has inside of the innermost one, as a convolution's weight has its taps.
std::optional<size_t> interleaved_dim(const Kernel& kernel) {
  if (kernel.numel() < kWidthFourFrom) return std::nullopt;
  for (const Access& load : kernel.loads()) {
    const auto dim = static_cast<size_t>(std::ranges::find(load.strides, 1) - load.strides.begin());
    if (dim + 1 < kernel.sizes.size() && streams(kernel, load) && load.strides.back() == kernel.sizes[dim] &&
        2 * kernel.sizes[dim] * std::ssize(kernel.nodes) <= kMaxUnrolledNodes) {
      return dim;
    }
  }
  return std::nullopt;
}

// Each thread takes all of that dimension, so that both layouts get wide accesses.
size_t arrange_interleaved(Kernel& kernel, size_t dim) {
  int64_t vector_width = std::gcd(kernel.sizes.back(), wanted_vector_width(kernel));
  while (vector_width * kernel.sizes[dim] * std::ssize(kernel.nodes) > kMaxUnrolledNodes) vector_width /= 2;
  split(kernel, kernel.sizes.size() - 1, vector_width);
  std::vector<size_t> order(kernel.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  const auto moved = order.begin() + static_cast<ptrdiff_t>(dim);
  std::rotate(moved, moved + 1, order.end() - 1);
  permute(kernel, order);
  return 2;
}

// Each thread takes a tile of up to 4x4 and a warp up to 8x4 tiles, so both layouts are touched in whole sectors.
size_t arrange_tiles(Kernel& kernel, size_t across) {
  const auto cut = [&](size_t dim, int64_t threads) {
    split(kernel, dim, std::gcd(kernel.sizes[dim], 4));
    split(kernel, dim, std::gcd(kernel.sizes[dim], threads));
  };
  cut(kernel.sizes.size() - 1, 8);
  cut(across, 4);
  const size_t inner = kernel.sizes.size() - 3;
  std::vector<size_t> order;
  for (size_t d = 0; d <= inner; ++d) {
    if (d != across + 1 && d != across + 2) order.push_back(d);
  }
  order.insert(order.end(), {across + 1, inner + 1, across + 2, inner + 2});
  permute(kernel, order);
  return 2;
}

// Makes a vector of up to `wanted` elements of the dimensions from `first` on. Returns how many dimensions they are.
size_t cut_vector(Kernel& kernel, size_t first, int64_t wanted) {
  size_t unrolled = 0;
  for (; wanted > 1 && first + unrolled < kernel.sizes.size(); ++unrolled) {
    const size_t dim = kernel.sizes.size() - 1 - unrolled;
    const int64_t vector_width = std::gcd(kernel.sizes[dim], wanted);
    if (vector_width < kernel.sizes[dim]) {
      split(kernel, dim, vector_width);
      return unrolled + 1;
    }
    wanted /= vector_width;
  }
  return unrolled;
}

CudaStage make_stage(Kernel kernel, size_t first_unit_dim, size_t unrolled) {
  CudaStage stage{std::move(kernel)};
  const Dims& sizes = stage.kernel.sizes;
  stage.first_vector_dim = sizes.size() - unrolled;
  for (size_t d = first_unit_dim; d < sizes.size(); ++d)
    (d < stage.first_vector_dim ? stage.units : stage.vector_width) *= sizes[d];
  return stage;
}

CudaLayout arrange_pointwise(Kernel kernel) {
  simplify(kernel);
  size_t unrolled = 0;
  if (const std::optional<size_t> inside = interleaved_dim(kernel)) {
    unrolled = arrange_interleaved(kernel, *inside);
  } else if (const std::optional<size_t> across = transposed_dim(kernel)) {
    unrolled = arrange_tiles(kernel, *across);
  } else {
    unrolled = cut_vector(kernel, 0, wanted_vector_width(kernel));
  }
  CudaLayout layout{kernel.sizes};
  layout.rows.resize(kernel.sizes.size() - unrolled);
  layout.stages.push_back(make_stage(std::move(kernel), layout.rows.size(), unrolled));
  return layout;
}

// A warp on one short row has too few bytes in flight, and spends its instructions on the row's overhead. So many rows
// of up to 128 elements go two or four to a warp, with each thread standing for several of ATen's.
int64_t team_within_warp(const Kernel& staged, int64_t longest) {
  int64_t team = kWarp;
  const auto is_narrow = [](const Kernel& stage) { return stage.reduction && stage.reduction.width < kWarp; };
  if (std::ranges::any_of(staged.stages, is_narrow)) return team;
  while (team > kSmallestTeam && longest <= team / 2 * kElementsInShortRow &&
         staged.numel() % (2 * kWarp / team) == 0) {
    team /= 2;
  }
  return team;
}

int64_t input_bytes_an_element(const Kernel& staged) {
  std::set<BufferId> held;
  int64_t bytes = 0;
  for (const Kernel& stage : staged.stages) {
    for (const Access& load : stage.loads()) bytes += held.insert(load.buffer).second ? size_of(load.dtype) : 0;
    for (BufferId buffer : stage.writes()) held.insert(buffer);
  }
  return bytes;
}

// All stages get about as many units as the longest reduction, so that a thread meets its own elements again.
CudaLayout arrange_rows(Kernel staged, std::span<const Buffer> buffers) {
  CudaLayout layout{staged.sizes, kWarp};
  const int64_t rows = staged.numel();
  int64_t longest = 1;
  int64_t vector_width = 4;
  for (Kernel& stage : staged.stages) {
    longest = std::max(longest, stage.reduction.length);
    layout.team = std::max<int64_t>(layout.team, int64_t{stage.reduction.width} * stage.reduction.busy_groups());
    if (stage.numel() > rows) vector_width = std::max(vector_width, wanted_vector_width(stage));
  }
  const bool crowded = rows * longest >= kWidthEightFrom * kElementsInFlight;
  if (crowded && layout.team == kWarp) layout.team = team_within_warp(staged, longest);
  while (vector_width > 1 && longest / vector_width < layout.team) vector_width /= 2;
  // Threads without a unit still compute, so narrower accesses are better than a last trip that is half idle.
  if (crowded && vector_width == 8 && longest < layout.team * kElementsInFlight &&
      longest % (layout.team * 8) == layout.team * 4)
    vector_width = 4;

  layout.prefetch = block_prefetch(staged, buffers);
  // While one warp sums a long row, the rest of its team waits. Without a prefetch to keep the memory busy meanwhile,
  // smaller teams leave room for more rows.
  const bool halves_team = layout.team == kWarp && longest >= kLongRowForOneWarp && !layout.prefetch;
  const int64_t in_flight = kElementsInFlight * (halves_team ? 2 : 1);
  // Where one warp sums a long row, the later stages' loads can be in flight during the sum.
  const bool hides_loads = layout.team == kWarp && longest >= kShortestEarlyRow && longest <= kLongestEarlyRow &&
                           input_bytes_an_element(staged) <= kMaxEarlyBytes;
  int64_t units = 1;
  for (Kernel& stage : staged.stages) {
    const auto wanted = static_cast<uint64_t>(std::max<int64_t>(1, vector_width * (stage.numel() / rows) / longest));
    const size_t unrolled = cut_vector(stage, layout.rows.size(), static_cast<int64_t>(std::bit_floor(wanted)));
    const CudaStage& made = layout.stages.emplace_back(make_stage(std::move(stage), layout.rows.size(), unrolled));
    units = std::max(units, crowded ? divide_up(made.units * made.vector_width, in_flight) : made.units);
  }
  if (layout.team >= kWarp) layout.team = std::clamp(divide_up(units, kWarp) * kWarp, layout.team, kLargestTeam);
  for (CudaStage& stage : layout.stages) stage.trips = divide_up(stage.units, layout.team);
  if (longest > kLongestSharedRow) {
    CudaStage& stage = layout.stages[0];
    stage.trips = kElementsARound / stage.vector_width;
    stage.rounds = divide_up(stage.units, stage.trips * layout.team);
  }
  layout.loads_early = layout.stages.size() > 1 && (hides_loads || rows * layout.team <= kSparseThreads);
  return layout;
}

CudaLayout arrange_cluster(Kernel staged, std::span<const Buffer> buffers, int blocks) {
  const int64_t vector_width = 16 / size_of(staged.stages[0].nodes[0].dtype);
  const bool is_short = staged.stages[0].reduction.length / vector_width / blocks < kUnitsForLargeBlocks;
  const int64_t threads = std::max<int64_t>(is_short ? 128 : 256, kClusterColumns / blocks);
  CudaLayout layout{staged.sizes, blocks * threads, blocks};
  layout.prefetch = cluster_prefetch(staged, buffers);
  for (Kernel& stage : staged.stages) {
    const size_t unrolled = cut_vector(stage, layout.rows.size(), vector_width);
    layout.stages.push_back(make_stage(std::move(stage), layout.rows.size(), unrolled));
  }
  CudaStage& last = layout.stages.back();
  // A round takes whole lines of the table, which needs more threads if a unit is narrower than a column.
  const int64_t narrowest = last.units > 1 ? last.vector_width : vector_width;
  layout.team = std::max(layout.team, kClusterColumns * layout.stages[0].kernel.reduction.vector / narrowest);
  while (layout.threads() > kLargestTeam) layout.blocks *= 2;
  if (!last.kernel.reduction) last.rounds = divide_up(last.units, layout.team);
  return layout;
}

}  // namespace

CudaLayout arrange_for_cuda(Kernel kernel, std::span<const Buffer> buffers) {
  if (kernel.reduction) kernel = as_staged(std::move(kernel));
  if (kernel.stages.empty()) return arrange_pointwise(std::move(kernel));
  const int blocks = cluster_size(kernel, buffers);
  return blocks > 1 ? arrange_cluster(std::move(kernel), buffers, blocks) : arrange_rows(std::move(kernel), buffers);
}

}  // namespace respool
