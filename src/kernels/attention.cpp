#include "kernels/attention.h"

#include <algorithm>

namespace respool {
namespace {

// Rows are loaded 16 bytes at a time, through 32-bit indices.
bool has_wide_rows(const View& view) {
  const auto is_whole = [](int64_t elements) { return elements % 8 == 0; };
  for (size_t d = 0; d < 3; ++d) {
    if (view.sizes[d] > 1 && !is_whole(view.strides[d])) return false;
  }
  return view.strides[3] == 1 && is_whole(view.offset) && is_whole(view.sizes[3]) && view.end_byte() <= INT32_MAX;
}

}  // namespace

std::vector<Kernel> attention_kernels(const AttentionOperands& operands) {
  constexpr int64_t kMaxDepth = 128;
  constexpr int64_t kMaxKeysLoaded = 1 << 19;  // by all blocks together
  const auto& [query, key, value, mask, result, scale, is_causal] = operands;
  const int64_t keys = key.sizes[2];
  if (!std::ranges::all_of(std::array{query, key, value, result}, has_wide_rows) || value.sizes != key.sizes ||
      key.sizes[0] != query.sizes[0] || query.sizes[1] % key.sizes[1] != 0 || query.sizes[3] > kMaxDepth ||
      query.sizes[0] * query.sizes[1] * divide_up(query.sizes[2], 16) * keys > kMaxKeysLoaded ||
      (mask && (mask->strides[3] != 1 || mask->end_byte() > INT32_MAX))) {
    return {};
  }
  const auto access = [](const View& view) { return Access{view.buffer, view.dtype, view.offset, view.strides}; };
  Kernel kernel{.sizes = query.sizes, .stores = {{access(result), 0}}};
  for (const std::optional<View>& operand : {std::optional(query), std::optional(key), std::optional(value), mask}) {
    if (operand) kernel.nodes.push_back({.code = Opcode::Load, .dtype = operand->dtype, .access = access(*operand)});
  }
  kernel.attention = {keys, query.sizes[1] / key.sizes[1], static_cast<float>(scale), is_causal};
  std::vector<Kernel> kernels;
  for (const auto& [warps, tiles] : {std::pair{4, 1}, {8, 1}, {4, 2}, {8, 2}}) {
    const bool fits_registers = tiles * query.sizes[3] <= kMaxDepth;
    if (!fits_registers || (!kernels.empty() && keys <= 8L * warps * tiles)) continue;
    kernel.attention.warps = warps;
    kernel.attention.tiles = tiles;
    kernels.push_back(kernel);
  }
  return kernels;
}

Dims sizes_of_operand(const Kernel& attention, size_t load) {
  Dims sizes = attention.sizes;
  if (load == 1 || load == 2)
    sizes = {sizes[0], sizes[1] / attention.attention.group, attention.attention.keys, sizes[3]};
  if (load == 3) sizes[3] = attention.attention.keys;
  return sizes;
}

}  // namespace respool
