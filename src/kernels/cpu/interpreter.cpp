#include "kernels/cpu/interpreter.h"

#include <algorithm>

#include "kernels/cpu/math.h"
#include "kernels/cpu/reducer.h"

namespace respool {
namespace {

constexpr int64_t kTile = 1024;      // elements
constexpr int64_t kBatch = 1 << 13;  // elements of the rows that go through all stages together

// The runs along the last dimension, whole or in part, that make up a tile.
class Runs {
 public:
  void cover(const Dims& sizes, int64_t begin, int64_t count) {
    rank_ = sizes.size();
    lengths_.clear();
    starts_.clear();
    while (count > 0) {
      starts_.resize(starts_.size() + rank_);
      int64_t* index = starts_.data() + starts_.size() - rank_;
      int64_t rest = begin;
      for (size_t d = rank_; d-- > 0; rest /= sizes[d]) index[d] = rest % sizes[d];
      lengths_.push_back(rank_ == 0 ? 1 : std::min(count, sizes.back() - index[rank_ - 1]));
      begin += lengths_.back();
      count -= lengths_.back();
    }
  }

  void transfer(const Access& access, char* buffer, char* tile, bool to_tile) const {
    const int item = size_of(access.dtype);
    const int64_t stride = rank_ == 0 ? 1 : access.strides.back();
    for (size_t row = 0; row < lengths_.size(); tile += lengths_[row++] * item) {
      char* memory = start_of(row, access, buffer);
      if (to_tile) {
        copy_strided(access.dtype, tile, 1, memory, stride, lengths_[row]);
      } else {
        copy_strided(access.dtype, memory, stride, tile, 1, lengths_[row]);
      }
    }
  }

  // Where the tile lies in memory, if it does so in one piece.
  char* in_place(const Access& access, char* buffer) const {
    return lengths_.size() == 1 && rank_ > 0 && access.strides.back() == 1 ? start_of(0, access, buffer) : nullptr;
  }

 private:
  char* start_of(size_t row, const Access& access, char* buffer) const {
    int64_t offset = access.offset;
    for (size_t d = 0; d < rank_; ++d) offset += starts_[row * rank_ + d] * access.strides[d];
    return buffer + offset * size_of(access.dtype);
  }

  size_t rank_ = 0;
  Dims lengths_;
  Dims starts_;  // `rank_` indices a row
};

// Evaluates a kernel's nodes for one tile after another. A thread has one at a time.
class Tiles {
 public:
  Tiles(const Kernel& kernel, std::span<char* const> addresses) : kernel_(kernel), addresses_(addresses) {
    scratch_.values.resize(kernel.nodes.size());
    assign_tiles();
  }

  // Evaluates a tile that starts at index `at`, and returns its length.
  int64_t evaluate_from(int64_t at, int64_t end) {
    int64_t count = std::min(kTile, end - at);
    const int64_t run = kernel_.sizes.empty() ? 1 : kernel_.sizes.back();
    if (run >= kTile / 4) count = std::min(count, run - at % run);
    scratch_.runs.cover(kernel_.sizes, at, count);
    for (size_t n = 0; n < kernel_.nodes.size(); ++n) {
      const Node& node = kernel_.nodes[n];
      char* tile = destination(n);
      scratch_.values[n] = tile;
      if (node.code == Opcode::Load) {
        scratch_.values[n] = load(node.access, tile);
      } else if (node.code != Opcode::Constant) {
        evaluate(node, kernel_.nodes[node.in[0]].dtype, tile, {value(node.in[0]), value(node.in[1]), value(node.in[2])},
                 count);
      } else if (count > longest_) {
        copy_strided(node.dtype, tile, 1, &node.bits, 0, count);
      }
    }
    longest_ = std::max(longest_, count);
    return count;
  }

  const char* value(int node) const { return node < 0 ? nullptr : scratch_.values[node]; }

  void store(const Store& store) const {
    char* buffer = addresses_[store.access.buffer];
    if (value(store.node) == scratch_.runs.in_place(store.access, buffer)) return;
    scratch_.runs.transfer(store.access, buffer, const_cast<char*>(value(store.node)), false);
  }

 private:
  // With room to spare, so that the tiles do not all start in one set of the cache.
  struct alignas(64) Tile {
    std::array<char, kTile * sizeof(double) + 320> bytes;
  };

  struct Scratch {
    std::vector<Tile> memory;
    std::vector<const char*> values;  // by node, like the next two
    std::vector<int> tile_of;
    std::vector<size_t> needed_until;
    std::vector<int> free;
    Runs runs;
  };

  static Scratch& of_thread() {
    thread_local Scratch scratch;
    return scratch;
  }

  // A tile is used again once its value is dead, which keeps a long chain within the first cache.
  void assign_tiles() {
    const std::vector<Node>& nodes = kernel_.nodes;
    std::vector<size_t>& until = scratch_.needed_until;
    until.assign(nodes.size(), 0);
    for (size_t n = 0; n < nodes.size(); ++n) {
      for (int operand : nodes[n].in) {
        if (operand >= 0) until[operand] = nodes[operand].code == Opcode::Constant ? nodes.size() : n;
      }
    }
    for (const Store& store : kernel_.stores) until[store.node] = nodes.size();

    int tiles = 0;
    scratch_.free.clear();
    scratch_.tile_of.resize(nodes.size());
    for (size_t n = 0; n < nodes.size(); ++n) {
      const bool reuses = !scratch_.free.empty() && nodes[n].code != Opcode::Constant;
      scratch_.tile_of[n] = reuses ? scratch_.free.back() : tiles++;
      if (reuses) scratch_.free.pop_back();
      for (int operand : nodes[n].in) {
        if (operand < 0 || until[operand] != n) continue;
        scratch_.free.push_back(scratch_.tile_of[operand]);
        until[operand] = 0;
      }
    }
    scratch_.memory.resize(std::max<size_t>(scratch_.memory.size(), tiles));
  }

  // The last operation writes straight to memory, where all loads from there have been copied.
  char* destination(size_t n) const {
    const Store& store = kernel_.stores[0];
    const bool is_result = n + 1 == kernel_.nodes.size() && kernel_.stores.size() == 1 && !kernel_.reduction &&
                           kernel_.nodes[n].in[0] >= 0;
    char* memory = is_result ? scratch_.runs.in_place(store.access, addresses_[store.access.buffer]) : nullptr;
    return memory ? memory : scratch_.memory[scratch_.tile_of[n]].bytes.data();
  }

  const char* load(const Access& access, char* tile) const {
    const auto overwrites = [&](const Store& store) { return store.access.buffer == access.buffer; };
    const char* memory = scratch_.runs.in_place(access, addresses_[access.buffer]);
    if (memory && std::none_of(kernel_.stores.begin(), kernel_.stores.end(), overwrites)) return memory;
    scratch_.runs.transfer(access, addresses_[access.buffer], tile, true);
    return tile;
  }

  const Kernel& kernel_;
  std::span<char* const> addresses_;
  Scratch& scratch_ = of_thread();
  int64_t longest_ = 0;  // tile so far, to which length the constants are filled
};

void run_pointwise(const Kernel& kernel, std::span<char* const> addresses, int64_t begin, int64_t end) {
  Tiles tiles(kernel, addresses);
  for (int64_t at = begin; at < end;) {
    at += tiles.evaluate_from(at, end);
    for (const Store& store : kernel.stores) tiles.store(store);
  }
}

float* start_of_row(const Kernel& kernel, const Access& access, std::span<char* const> addresses, int64_t row) {
  int64_t offset = access.offset;
  for (size_t d = kernel.outer_rank(); d-- > 0; row /= kernel.sizes[d])
    offset += row % kernel.sizes[d] * access.strides[d];
  return reinterpret_cast<float*>(addresses[access.buffer]) + offset;
}

void run_reduction(const Kernel& kernel, std::span<char* const> addresses, int64_t begin, int64_t end) {
  const auto reduce = [&](int64_t row, const float* values) {
    const std::array<float, 2> statistics = reduce_on_cpu(kernel.reduction, values);
    for (const Store& store : kernel.stores)
      *start_of_row(kernel, store.access, addresses, row) = statistics[store.statistic];
  };
  const int64_t length = kernel.reduction.length;
  const Node& value = kernel.nodes[kernel.stores[0].node];
  if (value.code == Opcode::Load && kernel.sizes.back() == length && value.access.strides.back() == 1) {
    for (int64_t row = begin; row < end; ++row) reduce(row, start_of_row(kernel, value.access, addresses, row));
    return;
  }

  const int64_t batch = std::max<int64_t>(1, kTile / length);
  thread_local std::vector<float> values;
  values.resize(std::max<size_t>(values.size(), batch * length));
  Tiles tiles(kernel, addresses);
  for (int64_t first = begin; first < end; first += batch) {
    const int64_t rows = std::min(batch, end - first);
    for (int64_t done = 0; done < rows * length;) {
      const int64_t count = tiles.evaluate_from(first * length + done, (first + rows) * length);
      copy_strided(DType::F32, values.data() + done, 1, tiles.value(kernel.stores[0].node), 1, count);
      done += count;
    }
    for (int64_t row = 0; row < rows; ++row) reduce(first + row, values.data() + row * length);
  }
}

void run_stages(const Kernel& kernel, std::span<char* const> addresses, int64_t begin, int64_t end) {
  const CpuWork work = cpu_work(kernel);
  const int64_t batch = std::max<int64_t>(1, kBatch / work.elements_per_item);
  for (int64_t first = begin; first < end; first += batch) {
    for (const Kernel& stage : kernel.stages) {
      const int64_t items = cpu_work(stage).items / work.items;
      run_on_cpu(stage, addresses, first * items, std::min(end, first + batch) * items);
    }
  }
}

}  // namespace

bool runs_on_cpu(const Kernel& kernel) {
  return (!kernel.reduction || kernel.reduction.is_for_cpu()) &&
         std::none_of(kernel.nodes.begin(), kernel.nodes.end(), [](const Node& node) {
           return is_half(node.dtype) || is_fp8(node.dtype) || node.code > Opcode::Fma;
         });
}

CpuWork cpu_work(const Kernel& kernel) {
  if (kernel.reduction) return {kernel.numel() / kernel.reduction.length, kernel.reduction.length};
  CpuWork work{kernel.numel(), 1};
  for (const Kernel& stage : kernel.stages) {
    work.elements_per_item = std::max(work.elements_per_item, stage.numel() / work.items);
  }
  return work;
}

void run_on_cpu(const Kernel& kernel, std::span<char* const> addresses, int64_t begin, int64_t end) {
  (kernel.reduction        ? run_reduction
   : kernel.stages.empty() ? run_pointwise
                           : run_stages)(kernel, addresses, begin, end);
}

}  // namespace respool
