#include "kernels/cuda/attention_code.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>

#include "cuda/kernel_cache.h"
#include "kernels/cuda/math.h"

namespace respool {
namespace {

constexpr std::string_view kAttention =
#include "embedded/mma_instruction.cuh.inc"
// after what it calls
#include "embedded/attention.cuh.inc"
    ;

}  // namespace

CudaKernel generate_attention(const Kernel& kernel) {
  const Attention& attention = kernel.attention;
  const int64_t heads = kernel.sizes[1];
  const int64_t tiles = divide_up(kernel.sizes[2], 16);
  const int64_t pitch = kernel.sizes[3] + 4;
  CudaKernel result{.constants = {std::bit_cast<uint32_t>(attention.scale), 0},
                    .blocks = static_cast<unsigned>(kernel.sizes[0] * heads * tiles),
                    .threads = 32U * attention.warps,
                    .shared_bytes = static_cast<unsigned>(attention.warps * 16 * pitch * 4)};
  std::string parameters;
  const auto rows = [&](const Access& access, int64_t group) {
    const size_t number = result.pointers.size();
    result.pointers.push_back({access.buffer, access.offset * size_of(access.dtype)});
    parameters += fmt::format("unsigned short* p{}, ", number);
    const Dims& strides = access.strides;
    return fmt::format("p{} + (batch * {}u + head / {}u * {}u), {}u", number, strides[0], group, strides[1],
                       strides[2]);
  };
  const std::vector<Access> loads = kernel.loads();
  std::vector<std::string> operands(4);
  for (size_t i = 0; i < loads.size(); ++i) operands[i] = rows(loads[i], i == 1 || i == 2 ? attention.group : 1);
  const std::string stored = rows(kernel.stores[0].access, 1);
  const std::string constants = fmt::format(
      "  static constexpr unsigned QUERIES = {}, KEYS = {}, DEPTH = {}, PITCH = {}, WARPS = {}, TILES = {};\n"
      "  static constexpr bool IS_BF16 = {}, IS_CAUSAL = {}, HAS_MASK = {};\n",
      kernel.sizes[2], attention.keys, kernel.sizes[3], pitch, attention.warps, attention.tiles,
      loads[0].dtype == DType::BF16, attention.is_causal, loads.size() > 3);
  result.source = fmt::format(
      "{0}{1}\nstruct T {{\n{2}}};\n\n"
      "extern \"C\" __global__ void __launch_bounds__({3}) {4}({5}float scale, bool leads) {{\n"
      "  const unsigned head = blockIdx.x / {6}u % {7}u, batch = blockIdx.x / {6}u / {7}u;\n"
      "  attend<T>(blockIdx.x % {6}u * 16, {{{8}}}, {9}, scale, leads);\n}}\n",
      cuda_prelude(), kAttention, constants, result.threads, cuda::kEntryPoint, parameters, tiles, heads,
      fmt::join(operands, "}, {"), stored);
  return result;
}

}  // namespace respool
