#include "kernels/cuda/tiling.h"

#include <algorithm>
#include <map>
#include <set>

#include "kernels/matmul.h"

namespace respool {
namespace {

constexpr int kLineBytes = 2 * kSlab;  // one row of a slab
constexpr int kAlignment = 1024;       // of a stage
constexpr int kMaxStages = 32;
constexpr int kUnpackWarps = 16;

// A rough model of a Hopper, in nanoseconds. It only has to pick the tilings that are then timed.
constexpr double kLineIntoBlock = 1.7;
constexpr double kLineFromCache = 0.016;  // for all blocks together
constexpr double kLineUnpacked = 3.5;
constexpr double kBlockOverhead = 1500;
constexpr double kResult = 0.15;  // one element of an epilogue
constexpr double kDependentWgmma = 15;
constexpr double kDependentMma = 28;
constexpr double kWgmmaColumn = 0.27;
constexpr double kMma = 0.85;

class Tiler {
 public:
  Tiler(const Kernel& kernel, const cuda::Limits& gpu)
      : kernel_(kernel), matmul_(kernel.matmul), gpu_(gpu), weights_(static_cast<int>(weights_of_stage(kernel))) {}

  // Completes a tiling that has its form and its tile.
  bool fit(Tiling& tiling) const {
    const MatmulWarps warps = warps_of(kernel_, tiling);
    const int sums = warps.rows / 16 * weights_ * warps.columns / 2 * (parts_of(matmul_) > tiling.blocks ? 2 : 1);
    if (sums > (matmul_.unpacks ? 32 : 128)) return false;  // registers
    // Where blocks come in waves, two share a processor so that one's start and end hide behind the other.
    const int whole = gpu_.shared_bytes - kAlignment;
    const int half = gpu_.shared_bytes / 2 - 2 * kAlignment;
    if (waves(tiling) > 1 && fit_stages(tiling, half, 3)) return true;
    if (!fit_stages(tiling, whole, 4) && !fit_stages(tiling, whole, 3)) return false;
    // Blocks that start early would otherwise crowd onto the processors that are free first.
    if (waves(tiling) == 1) tiling.shared_bytes = std::max(tiling.shared_bytes, gpu_.shared_bytes / 2 + kAlignment);
    return true;
  }

  double time(const Tiling& tiling) const {
    const double columns = tiling.columns;
    const auto row_tiles = static_cast<double>(divide_up(tiling.rows, tiling.has_wgmma ? 64 : 16));
    const double sixteen = tiling.has_wgmma ? weights_ * row_tiles * std::max(kDependentWgmma, columns * kWgmmaColumn)
                                            : std::max(kDependentMma, weights_ * row_tiles * columns / 8 * kMma);
    const double lines = tiling.rows + weights_ * columns;
    const double slab =
        std::max({lines * kLineIntoBlock, 4 * sixteen, matmul_.unpacks ? weights_ * columns * kLineUnpacked : 0});
    const double slabs = static_cast<double>(matmul_.part * parts_of(matmul_)) / tiling.blocks;
    const double in_blocks =
        static_cast<double>(waves(tiling)) * (slabs * slab + tiling.rows * columns * kResult + kBlockOverhead);
    const double in_cache = static_cast<double>(blocks(tiling)) * slabs * lines * kLineFromCache + kBlockOverhead;
    return std::max(in_blocks, in_cache) + std::min(in_blocks, in_cache) / 4;
  }

 private:
  int64_t blocks(const Tiling& tiling) const {
    int64_t columns = 0;
    for (const Kernel& stage : kernel_.stages) columns += divide_up(columns_of(kernel_, stage), tiling.columns);
    return columns * divide_up(matmul_.rows, tiling.rows) * tiling.blocks;
  }

  // A cluster lies within one group of processors, and the larger ones leave some over.
  int64_t waves(const Tiling& tiling) const {
    return divide_up(blocks(tiling), tiling.blocks > 2 ? gpu_.processors * 9 / 10 : gpu_.processors);
  }

  bool suits(const Tiling& tiling, int step) const {
    if (step > 1 && tiling.has_wgmma && matmul_.depth % kSlab != 0) return false;  // TMA then copies one slab at a time
    if (!matmul_.unpacks) return step <= std::min<int64_t>(4, matmul_.part);
    constexpr int kMaxRounds = 4;
    const int rows_at_once = 32 * kUnpackWarps / (8 * step);
    return tiling.columns % rows_at_once == 0 && weights_ * tiling.columns <= kMaxRounds * rows_at_once;
  }

  bool fit_stages(Tiling& tiling, int room, int fewest) const {
    for (const int step : {8, 4, 2, 1}) {
      const auto turns = static_cast<int>(divide_up(matmul_.part, step) * parts_of(matmul_) / tiling.blocks);
      const int of_weights = step * weights_ * tiling.columns * kLineBytes;
      const int stage = static_cast<int>(divide_up(step * tiling.rows, 8)) * kAlignment + of_weights;
      const int overhang = tiling.has_wgmma ? std::max(0, 63 * kLineBytes - of_weights) : 0;  // what wgmma reads
      const int sums = weights_ * tiling.rows * (tiling.columns + 8) * 4;
      tiling.step = step;
      tiling.stages = std::min({(room - kAlignment - overhang) / stage, turns, kMaxStages});
      tiling.shared_bytes = std::max(tiling.stages * stage + overhang, sums) + kAlignment;
      if (suits(tiling, step) && tiling.stages >= std::min(fewest, turns) && tiling.shared_bytes <= room) return true;
    }
    return false;
  }

  const Kernel& kernel_;
  const Matmul& matmul_;
  const cuda::Limits& gpu_;
  int weights_;
};

std::set<int> tile_heights(int64_t rows) {
  constexpr int kMaxTileRows = 128;
  constexpr int kMaxEqualTiles = 8;
  std::set<int> heights;
  for (int tiles = 1; tiles <= kMaxEqualTiles && rows > 16L * (tiles - 1); ++tiles) {
    if (divide_up(rows, tiles) <= kMaxTileRows) heights.insert(static_cast<int>(divide_up(rows, tiles)));
  }
  for (int height = 64; height <= kMaxTileRows && height * int64_t{kMaxEqualTiles} < rows; height *= 2)
    heights.insert(height);
  return heights;
}

}  // namespace

MatmulWarps warps_of(const Kernel& kernel, const Tiling& tiling) {
  const int unpack = kernel.matmul.unpacks ? kUnpackWarps : 0;
  if (tiling.has_wgmma) return {16, tiling.columns, 4 * static_cast<int>(divide_up(tiling.rows, 64)), 1, unpack};
  const int rows = tiling.rows > 32 ? 32 : 16;
  const auto down = static_cast<int>(divide_up(tiling.rows, rows));
  int across = down > 2 ? 2 : 4;
  while (tiling.columns / 8 % across != 0) across /= 2;
  return {rows, tiling.columns / across, down * across, unpack > 0 && tiling.rows <= 8 ? 1 : 4, unpack};
}

std::vector<Tiling> tilings_for(const Kernel& kernel, const cuda::Limits& gpu, bool has_wgmma, size_t count) {
  constexpr int kMaxCluster = 8;
  if (gpu.architecture < 80 || (has_wgmma && gpu.architecture != 90)) return {};
  const Tiler tiler(kernel, gpu);
  const auto parts = static_cast<int>(parts_of(kernel.matmul));
  const bool has_clusters = gpu.architecture >= 90 && parts > 1 && parts <= kMaxCluster;
  std::multimap<double, Tiling> by_time;
  for (const int rows : tile_heights(kernel.matmul.rows)) {
    for (const int columns : {8, 16, 24, 32, 40, 48, 64, 72, 96, 128, 192, 256}) {
      for (int blocks = 1; blocks <= (has_clusters ? parts : 1); blocks = std::max(parts, blocks + 1)) {
        Tiling tiling{.rows = rows, .columns = columns, .blocks = blocks, .has_wgmma = has_wgmma};
        if (tiler.fit(tiling)) by_time.emplace(tiler.time(tiling), tiling);
      }
    }
  }
  std::vector<Tiling> tilings;
  for (const auto& [time, tiling] : by_time) {
    if (tilings.size() < count) tilings.push_back(tiling);
  }
  return tilings;
}

}  // namespace respool
