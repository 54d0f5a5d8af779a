#include "kernels/cuda/accesses.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "kernels/cuda/math.h"

namespace respool {
namespace {

constexpr int64_t kWidestAccess = 16;    // bytes
constexpr int64_t kLargestTable = 1024;  // bytes
constexpr size_t kMaxTables = 4;

// The compiler takes more instructions to move bfloat16 values one by one than as the halves of words.
bool moves_in_pairs(DType dtype, int64_t count) { return dtype == DType::BF16 && count > 1; }

std::string pack_type(DType dtype, int64_t count) {
  if (moves_in_pairs(dtype, count)) return fmt::format("Pack<unsigned, {}>", count / 2);
  return fmt::format("Pack<{}, {}>", memory_type(dtype), count);
}

std::string unpacked(DType dtype, int64_t count, const std::string& pack, int64_t index) {
  if (!moves_in_pairs(dtype, count)) return to_register(dtype, fmt::format("{}.at[{}]", pack, index));
  return fmt::format("__uint_as_float({}.at[{}] {})", pack, index / 2, index % 2 == 0 ? "<< 16" : "& 0xffff0000u");
}

}  // namespace

CudaMemory::CudaMemory(const CudaLayout& layout, std::span<const Buffer> buffers, std::set<BufferId> elided,
                       std::string& body)
    : layout_(layout), buffers_(buffers), elided_(std::move(elided)), body_(body) {
  for (CudaStage stage : layout.stages) {
    stage.kernel.for_each_access([&](const Access& access) {
      wide_ |= std::max(extent(stage.kernel.sizes, access.strides), stage.kernel.numel()) >
               std::numeric_limits<int32_t>::max();
    });
  }
}

size_t CudaMemory::window_of(size_t stage, const Access& access) {
  const CudaStage& current = layout_.stages[stage];
  Window window{access.buffer, access.dtype, access.strides};
  window.row_strides.resize(layout_.rows.size());
  for (size_t d = layout_.rows.size(); d < current.first_vector_dim; ++d) {
    const int64_t size = current.kernel.sizes[d];
    if (size == 1) continue;
    if (window.unit_sizes.empty() || window.unit_strides.back() != access.strides[d] * size) {
      window.unit_sizes.push_back(1);
      window.unit_strides.push_back(0);
    }
    window.unit_sizes.back() *= size;
    window.unit_strides.back() = access.strides[d];
  }
  if (window.unit_strides == Dims{0}) window.unit_sizes = window.unit_strides = {};

  const auto key = [](const Window& w) {
    return std::tie(w.buffer, w.dtype, w.row_strides, w.unit_sizes, w.unit_strides);
  };
  for (size_t w = 0; w < windows_.size(); ++w) {
    if (key(windows_[w]) == key(window)) return w;
  }
  const int64_t aligned = std::min<int64_t>(kWidestAccess, buffers_[access.buffer].alignment);
  window.width = std::max<int64_t>(1, aligned / size_of(access.dtype));
  for (int64_t stride : window.row_strides) window.width = std::gcd(window.width, stride);
  for (int64_t stride : window.unit_strides) window.width = std::gcd(window.width, stride);
  window.base = access.offset / window.width * window.width;
  windows_.push_back(std::move(window));
  return windows_.size() - 1;
}

CudaMemory::Element CudaMemory::element(size_t stage, size_t window, const Access& access, int64_t trip,
                                        int64_t item) const {
  const CudaStage& current = layout_.stages[stage];
  const Dims& sizes = current.kernel.sizes;
  int64_t position = access.offset;
  for (size_t d = sizes.size(); d-- > current.first_vector_dim; item /= sizes[d]) {
    position += item % sizes[d] * access.strides[d];
  }
  return {windows_[window].unit_sizes.empty() ? 0 : trip, position};
}

std::string CudaMemory::unit(int64_t trip) const { return fmt::format("(first + t + {}u)", trip * layout_.team); }

std::string CudaMemory::guard(size_t stage, int64_t trip) const {
  const int64_t units = layout_.stages[stage].units;
  if (layout_.stages[stage].rounds == 1 && (trip + 1) * layout_.team <= units) return "";
  return fmt::format("if ({} < {}u) ", unit(trip), units);
}

std::string CudaMemory::address(size_t w, Element at) {
  Window& window = windows_[w];
  window.used = true;
  std::string text = fmt::format("p{}", w);
  const Dims steps = contiguous_strides(window.unit_sizes);
  for (size_t d = 0; d < steps.size(); ++d) {
    if (window.unit_strides[d] == 0) continue;
    const std::string wrapped = d == 0 ? "" : fmt::format(" % {}u", window.unit_sizes[d]);
    text += fmt::format(" + ({})({} / {}u{}) * {}u", index_type(), unit(at.first), steps[d], wrapped,
                        window.unit_strides[d]);
  }
  return fmt::format("({} + {})", text, at.second - window.base);
}

// Where a cluster's reducer has left `count` elements of the last stage's unit, or nothing.
std::string CudaMemory::kept_address(size_t stage, size_t w, Element at, int64_t count) const {
  if (w != kept_window_) return "";
  const int64_t vector_width = layout_.stages[stage].vector_width;
  const int64_t item = at.second - layout_.stages[0].kernel.nodes[0].access.offset;
  if (item < 0 || item + count > vector_width) return "";
  return fmt::format("(reducer0.kept() + (first / {}u + threadIdx.x + {}u) * {}u + {})", layout_.blocks,
                     at.first * layout_.threads(), vector_width, item);
}

std::string CudaMemory::start_of(const Access& load) {
  const size_t w = window_of(0, load);
  windows_[w].used = true;
  return fmt::format("p{} + {}", w, load.offset - windows_[w].base);
}

std::string CudaMemory::keep_row() {
  const CudaStage& last = layout_.stages.back();
  const Kernel& first = layout_.stages[0].kernel;
  const Access& row = first.nodes[0].access;
  const size_t source = window_of(0, row);
  for (const Access& load : last.kernel.loads()) {
    const size_t w = window_of(layout_.stages.size() - 1, load);
    const Window& window = windows_[w];
    if (load.buffer == row.buffer && load.dtype == row.dtype && window.row_strides == windows_[source].row_strides &&
        window.unit_strides == Dims{last.vector_width} &&
        window.unit_sizes[0] * last.vector_width == first.reduction.length) {
      kept_window_ = w;
    }
  }
  return start_of(row);
}

std::vector<CudaMemory::Table> CudaMemory::tables() {
  const size_t stage = layout_.stages.size() - 1;
  const Kernel& last = layout_.stages[stage].kernel;
  std::set<BufferId> written;
  for (const CudaStage& each : layout_.stages) {
    for (BufferId buffer : each.kernel.writes()) written.insert(buffer);
  }
  const auto rank = std::ssize(layout_.rows);
  std::map<size_t, int64_t> lengths;  // by window
  for (const Access& load : last.loads()) {
    if (written.contains(load.buffer)) continue;
    const size_t w = window_of(stage, load);
    const int64_t start = load.offset - windows_[w].base;
    const int64_t reach =
        extent({last.sizes.begin() + rank, last.sizes.end()}, {load.strides.begin() + rank, load.strides.end()});
    lengths[w] = std::max(lengths[w], start < 0 ? std::numeric_limits<int32_t>::max() : start + reach);
  }
  std::vector<Table> found;
  for (const auto& [w, length] : lengths) {
    const DType dtype = windows_[w].dtype;
    if (length > layout_.threads() || length * size_of(dtype) > kLargestTable || found.size() == kMaxTables) continue;
    windows_[w].used = true;
    found.push_back({fmt::format("p{}", w), dtype, length});
  }
  return found;
}

void CudaMemory::order_before(size_t stage) {
  for (const Touch& touch : layout_.stages[stage].kernel.touches()) {
    note_access(stage, windows_[window_of(stage, touch.access)], touch.writes);
  }
}

void CudaMemory::barrier() {
  body_ += layout_.blocks > 1      ? "  sync_cluster();\n"
           : layout_.team <= kWarp ? "  __syncwarp();\n"
                                   : "  __syncthreads();\n";
  unordered_.clear();
}

// Within a stage no thread touches what another writes, unless they all touch the same element.
void CudaMemory::note_access(size_t stage, const Window& window, bool is_store) {
  const bool is_shared_write = is_store && layout_.team > 1 && window.unit_sizes.empty();
  const auto conflicts = [&](const auto& earlier) {
    const auto& [buffer, other_stage, stores] = earlier;
    return buffer == window.buffer && (other_stage != stage ? stores || is_store : is_shared_write && !stores);
  };
  if (std::any_of(unordered_.begin(), unordered_.end(), conflicts)) barrier();
  unordered_.emplace(window.buffer, stage, is_store);
}

void CudaMemory::load(size_t stage, const std::set<BufferId>& skipped) {
  const CudaStage& current = layout_.stages[stage];
  std::map<size_t, Elements> wanted;
  for (const Access& access : current.kernel.loads()) {
    if (skipped.contains(access.buffer)) continue;
    const size_t w = window_of(stage, access);
    for (int64_t i = 0; i < current.trips * current.vector_width; ++i) {
      const Element at = element(stage, w, access, i / current.vector_width, i % current.vector_width);
      if (!windows_[w].held.contains(at)) wanted[w][at];
    }
  }
  for (auto& [w, elements] : wanted) emit_loads(stage, w, std::move(elements));
}

// One load for each aligned group that holds wanted elements, as narrow as covers them. It may read elements
// between and beside those, which cannot fault because it is aligned.
void CudaMemory::emit_loads(size_t stage, size_t w, Elements wanted) {
  Window& window = windows_[w];
  if (elided_.contains(window.buffer)) missed_.insert(window.buffer);
  note_access(stage, window, false);
  for (auto next = wanted.begin(); next != wanted.end();) {
    const auto [trip, position] = next->first;
    const auto end = wanted.lower_bound({trip, (position / window.width + 1) * window.width});
    int64_t count = 1;
    while (position / count != std::prev(end)->first.second / count) count *= 2;
    const int64_t start = position / count * count;
    const std::string pack = fmt::format("l{}", packs_++);
    const std::string kept = kept_address(stage, w, {trip, start}, count);
    body_ += fmt::format("  {0} {1} = {{}}; {2}{1} = *(const {0}*){3};\n", pack_type(window.dtype, count), pack,
                         window.unit_sizes.empty() ? "" : guard(stage, trip),
                         kept.empty() ? address(w, {trip, start}) : kept);
    for (; next != end; ++next)
      window.held[next->first] = unpacked(window.dtype, count, pack, next->first.second - start);
  }
}

std::string CudaMemory::value(size_t stage, const Access& load, int64_t trip, int64_t item) {
  const size_t w = window_of(stage, load);
  return windows_[w].held.at(element(stage, w, load, trip, item));
}

void CudaMemory::store(size_t stage, const std::vector<ElementValues>& values) {
  const CudaStage& current = layout_.stages[stage];
  std::map<size_t, Elements> stored;
  for (size_t s = 0; s < values.size(); ++s) {
    const Access& access = current.kernel.stores[s].access;
    const size_t w = window_of(stage, access);
    for (int64_t i = 0; i < std::ssize(values[s]); ++i) {
      stored[w][element(stage, w, access, i / current.vector_width, i % current.vector_width)] = values[s][i];
    }
    for (Window& window : windows_) {
      if (window.buffer == access.buffer) window.held.clear();
    }
  }
  for (auto& [w, elements] : stored) {
    if (!elided_.contains(windows_[w].buffer)) emit_stores(stage, w, elements);
    windows_[w].held = std::move(elements);
  }
}

std::string CudaMemory::packed(DType dtype, const ElementValues& elements) const {
  const bool in_pairs = moves_in_pairs(dtype, std::ssize(elements));
  std::vector<std::string> items;
  for (size_t i = 0; i < elements.size(); i += in_pairs ? 2 : 1) {
    if (!in_pairs) {
      items.push_back(to_memory(dtype, elements[i]));
    } else if (unrounded_.contains(elements[i]) && unrounded_.contains(elements[i + 1])) {
      items.push_back(
          fmt::format("round_bf16_pair({}, {})", unrounded_.at(elements[i]), unrounded_.at(elements[i + 1])));
    } else {
      items.push_back(fmt::format("bf16_pair({}, {})", elements[i], elements[i + 1]));
    }
  }
  return fmt::format("{}", fmt::join(items, ", "));
}

void CudaMemory::emit_stores(size_t stage, size_t w, const Elements& values) {
  const Window& window = windows_[w];
  note_access(stage, window, true);
  for (auto next = values.begin(); next != values.end();) {
    const auto [trip, start] = next->first;
    int64_t count = std::gcd(window.width, start);
    while (std::distance(next, values.lower_bound({trip, start + count})) < count) count /= 2;
    ElementValues elements;
    for (int64_t i = 0; i < count; ++i, ++next) elements.push_back(next->second);
    const bool is_shared = layout_.team > 1 && window.unit_sizes.empty();
    body_ += fmt::format("  {0}*({1}*){2} = {1}{{{{{3}}}}};\n", is_shared ? "if (t == 0) " : guard(stage, trip),
                         pack_type(window.dtype, count), address(w, {trip, start}), packed(window.dtype, elements));
  }
}

std::string CudaMemory::pointer_set_up(const std::function<std::string(int64_t)>& spell_stride) const {
  std::string text;
  for (size_t w = 0; w < windows_.size(); ++w) {
    if (!windows_[w].used) continue;
    std::vector<std::string> terms;
    for (size_t d = 0; d < layout_.rows.size(); ++d) {
      const int64_t stride = windows_[w].row_strides[d];
      if (stride != 0 && layout_.rows[d] > 1) terms.push_back(fmt::format("i{} * {}", d, spell_stride(stride)));
    }
    if (!terms.empty()) text += fmt::format("  p{} += {};\n", w, fmt::join(terms, " + "));
  }
  return text;
}

void CudaMemory::add_parameters(std::vector<std::string>& declarations, CudaKernel& kernel) const {
  for (size_t w = 0; w < windows_.size(); ++w) {
    const Window& window = windows_[w];
    if (!window.used) continue;
    declarations.push_back(fmt::format("{}* p{}", memory_type(window.dtype), w));
    kernel.pointers.push_back({window.buffer, window.base * size_of(window.dtype)});
  }
}

}  // namespace respool
