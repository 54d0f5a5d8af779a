#include "kernels/cuda/vector_code.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "kernels/cuda/math.h"
#include "kernels/space.h"

namespace respool {

VectorCode::VectorCode(std::vector<const Kernel*> twins, int64_t rows, int width, std::span<const Buffer> buffers,
                       std::string prefix, const Names& names)
    : twins_(std::move(twins)),
      kernel_(*twins_[0]),
      row_rank_(leading_rank(kernel_.sizes, rows)),
      width_(width),
      buffers_(buffers),
      prefix_(std::move(prefix)),
      held_(kernel_.nodes.size()) {
  for (size_t n = 0; n < kernel_.nodes.size(); ++n) {
    const Node& node = kernel_.nodes[n];
    if (node.code == Opcode::Load) load(n, names.node(n));
    std::vector<std::string>& values = values_.emplace_back(width, node.code == Opcode::Constant ? names.node(n) : "");
    for (int i = 0; i < width && node.code != Opcode::Constant; ++i) {
      values[i] = fmt::format("v{}_{}", n, i);
      compute += fmt::format("    const {} {} = {};\n", register_type(node.dtype), values[i], expression(n, i));
    }
  }
  for (size_t s = 0; s < kernel_.stores.size() && names.store; ++s) store(s, names.store(s));
}

// Unpacking is bound by its instructions, so its commonest conversions have shorter spellings.
std::string VectorCode::expression(size_t n, int element) const {
  const Node& node = kernel_.nodes[n];
  if (node.code == Opcode::MatmulSum) return fmt::format("sums[{}].at[{}]", node.bits, element);
  if (node.code == Opcode::Load) {
    const auto& [word, byte] = held_[n][element];
    return to_register(node.dtype, fmt::format("({})({})", memory_type(node.dtype),
                                               byte ? fmt::format("{} >> {}", word, 8 * byte) : word));
  }
  const auto operand = [&](size_t k, int i) { return node.in[k] < 0 ? "" : values_[node.in[k]][i]; };
  const Node& from = kernel_.nodes[node.in[0]];
  if (node.code == Opcode::Cast && node.dtype == DType::F32 && is_integer(from.dtype) && size_of(from.dtype) == 1) {
    const Held held = from.code == Opcode::Load ? held_[node.in[0]][element] : Held{operand(0, element)};
    return fmt::format("byte_to_float<{}>({}, {})", from.dtype == DType::I8, held.word, held.byte);
  }
  if (node.code == Opcode::Cast && node.dtype == DType::F16 && width_ > 1)
    return fmt::format("to_f16_of_pair({}, {}, {})", operand(0, element & ~1), operand(0, element | 1), element % 2);
  return cuda_expression(node, from.dtype, {operand(0, element), operand(1, element), operand(2, element)});
}

std::string VectorCode::index(const Access& access) const {
  std::vector<std::string> terms;
  int64_t inner = 1;
  for (size_t d = kernel_.sizes.size(); d-- > 0; inner = d == row_rank_ ? 1 : inner * kernel_.sizes[d]) {
    if (access.strides[d] == 0) continue;
    std::string term = d < row_rank_ ? "row" : "column";
    if (inner > 1) term += fmt::format(" / {}u", inner);
    if (d != 0 && d != row_rank_) term += fmt::format(" % {}u", kernel_.sizes[d]);
    terms.push_back(fmt::format("{} * {}u", term, access.strides[d]));
  }
  return terms.empty() ? "0" : fmt::format("({})", fmt::join(terms, " + "));
}

// The bytes that one instruction can move of a vector.
int VectorCode::alignment(const std::function<const Access&(const Kernel&)>& pick) const {
  const int64_t size = size_of(pick(kernel_).dtype);
  int64_t bytes = pick(kernel_).strides.back() == 1 ? std::gcd<int64_t>(16, width_ * size) : size;
  for (const Kernel* twin : twins_) {
    const Access& access = pick(*twin);
    bytes = std::gcd(std::gcd<int64_t>(bytes, buffers_[access.buffer].alignment), access.offset * size);
    for (size_t d = 0; d + 1 < access.strides.size(); ++d) bytes = std::gcd(bytes, access.strides[d] * size);
  }
  return static_cast<int>(bytes);
}

// Narrow values stay together in their words. Taking them apart would wait for the load.
void VectorCode::load(size_t node, const std::string& pointer) {
  const Access& access = kernel_.nodes[node].access;
  const int size = size_of(access.dtype);
  const int piece = alignment([&](const Kernel& twin) -> const Access& { return twin.nodes[node].access; });
  const int word = std::max(size, std::min(piece, 4));
  const std::string_view type = memory_type(access.dtype);
  const std::string_view word_type = word == size ? type : word == 4 ? "unsigned" : "unsigned short";
  const std::string pack = fmt::format("Pack<{}, {}>", word_type, piece / word);
  const int64_t stride = access.strides.back();
  const int pieces = stride == 0 ? 1 : width_ * size / piece;
  fields += fmt::format("    {} {}{}[{}];\n", pack, prefix_, node, pieces);
  registers += pieces * static_cast<int>(divide_up(piece, 4));
  for (int p = 0; p < pieces; ++p) {
    loads += fmt::format("    fields.{}{}[{}] = *(const {}*)({} + {} + {});\n", prefix_, node, p, pack, pointer,
                         index(access), stride * (p * piece / size));
  }
  if (stride == 1) requests += fmt::format("    prefetch_line({} + {});\n", pointer, index(access));
  for (int i = 0; i < width_; ++i) {
    const int byte = stride == 0 ? 0 : i * size;
    held_[node].push_back(
        {fmt::format("fields.{}{}[{}].at[{}]", prefix_, node, byte / piece, byte % piece / word), byte % word});
  }
}

void VectorCode::store(size_t store, const std::string& pointer) {
  const Store& to = kernel_.stores[store];
  const DType dtype = to.access.dtype;
  const int count =
      alignment([&](const Kernel& twin) -> const Access& { return twin.stores[store].access; }) / size_of(dtype);
  for (int first = 0; first < width_; first += count) {
    std::vector<std::string> elements;
    for (int i = first; i < first + count; ++i) elements.push_back(to_memory(dtype, values_[to.node][i]));
    stores += fmt::format("    *(Pack<{}, {}>*)({} + {} + {}) = {{{{{}}}}};\n", memory_type(dtype), count, pointer,
                          index(to.access), first * to.access.strides.back(), fmt::join(elements, ", "));
  }
}

std::string VectorCode::pair(int element) const {
  const int stored = kernel_.stores[0].node;
  const Node& node = kernel_.nodes[stored];
  const bool rounds = node.dtype == DType::BF16 && node.code == Opcode::Cast;
  const std::string& first = values_[rounds ? node.in[0] : stored][element];
  const std::string& second = values_[rounds ? node.in[0] : stored][element + 1];
  if (node.dtype == DType::F16) return fmt::format("{} | (unsigned){} << 16", first, second);
  return fmt::format("{}bf16_pair({}, {})", rounds ? "round_" : "", first, second);
}

}  // namespace respool
