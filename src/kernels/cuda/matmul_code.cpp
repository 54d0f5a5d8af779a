#include "kernels/cuda/matmul_code.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "cuda/kernel_cache.h"
#include "kernels/cuda/math.h"
#include "kernels/cuda/tiling.h"
#include "kernels/cuda/vector_code.h"
#include "kernels/matmul.h"

namespace respool {
namespace {

constexpr std::string_view kPipeline =
#include "embedded/pipeline.cuh.inc"
    ;
constexpr std::string_view kHopperForm =
#include "embedded/tma.cuh.inc"
#include "embedded/wgmma.cuh.inc"
    ;
constexpr std::string_view kAmpereForm =
#include "embedded/async_copy.cuh.inc"
#include "embedded/mma_instruction.cuh.inc"
// after what it calls
#include "embedded/mma.cuh.inc"
    ;
constexpr std::string_view kMatmulTile =
#include "embedded/matmul.cuh.inc"
    ;

// Writes the two structs that `matmul_tile` takes: `T` with the constants, and `Job` with the operands and the code
// around the sums. A block works on one of the stages, which is its `group`.
class MatmulGenerator {
 public:
  MatmulGenerator(const Kernel& kernel, std::span<const Buffer> buffers)
      : kernel_(kernel),
        matmul_(kernel.matmul),
        tiling_(matmul_.tiling),
        buffers_(buffers),
        warps_(warps_of(kernel, tiling_)),
        weights_(weights_of_stage(kernel)) {
    constexpr int64_t kMaxItems = 4;  // whose operands a thread holds at once
    const int64_t elements = int64_t{tiling_.rows} * tiling_.columns;
    const int64_t threads = 32L * warps_.math * tiling_.blocks;
    while (width_ < 8 && width_ * threads < elements) width_ *= 2;
    for (const Kernel& stage : kernel.stages) width_ = static_cast<int>(std::gcd<int64_t>(width_, stage.sizes.back()));
    items_ = std::min(kMaxItems, divide_up(elements, width_ * threads));
  }

  CudaKernel generate() {
    const std::string place = find_place();
    member("const Matrix*", "input", matrix(matmul_.input, matmul_.rows, tiling_.rows));
    std::string code = matmul_.unpacks ? unpacking() : plain_weights();
    code += epilogues();
    member("bool", "leads", constant("bool", 0));
    result_.threads = warps_.threads();
    result_.shared_bytes = tiling_.shared_bytes;
    result_.has_tensor_maps = tiling_.has_wgmma;
    std::vector<std::string> parameters = matrices_;
    parameters.insert(parameters.end(), pointers_.begin(), pointers_.end());
    parameters.insert(parameters.end(), constants_.begin(), constants_.end());
    result_.source = fmt::format(
        "{}{}{}{}\n{}\nstruct Job {{\n{}{}}};\n\n"
        "extern \"C\" __global__ void {}__launch_bounds__({}) {}({}) {{\n{}  matmul_tile<T>(Job{{{}}});\n}}\n",
        cuda_prelude(), kPipeline, tiling_.has_wgmma ? kHopperForm : kAmpereForm, kMatmulTile, constants_of_tiling(),
        members_, code, tiling_.blocks > 1 ? fmt::format("__cluster_dims__({}, 1, 1) ", tiling_.blocks) : "",
        result_.threads, cuda::kEntryPoint, fmt::join(parameters, ", "), place, fmt::join(values_, ", "));
    return std::move(result_);
  }

 private:
  static CudaKernel::Pointer start_of(const Access& access) {
    return {access.buffer, access.offset * size_of(access.dtype)};
  }

  // These three add a parameter, and return an expression for it.
  std::string matrix(const Access& access, int64_t rows, int box_rows) {
    result_.matrices.push_back(
        {start_of(access), {rows, matmul_.depth, 2 * access.strides[0], box_rows, tiling_.step}});
    matrices_.push_back(fmt::format("const __grid_constant__ Matrix m{}", matrices_.size()));
    return fmt::format("&m{}", matrices_.size() - 1);
  }
  std::string pointer(const Access& access) {
    result_.pointers.push_back(start_of(access));
    pointers_.push_back(fmt::format("{}* p{}", memory_type(access.dtype), pointers_.size()));
    return fmt::format("p{}", pointers_.size() - 1);
  }
  std::string constant(std::string_view type, uint64_t bits) {
    result_.constants.push_back(bits);
    constants_.push_back(fmt::format("{} c{}", type, constants_.size()));
    return fmt::format("c{}", constants_.size() - 1);
  }

  std::string parameter(const Node& node) {
    return node.code == Opcode::Load ? pointer(node.access) : constant(register_type(node.dtype), node.bits);
  }
  static std::string type_of(const Node& node) {
    return node.code == Opcode::Load ? fmt::format("const {}*", memory_type(node.dtype))
                                     : std::string(register_type(node.dtype));
  }

  std::string member(std::string_view type, std::string name, const std::string& value) {
    members_ += fmt::format("  {} {};\n", type, name);
    values_.push_back(value);
    return name;
  }

  std::string by_group(const std::function<std::string(size_t)>& value) const {
    std::string text;
    for (size_t s = 0; s + 1 < kernel_.stages.size(); ++s) text += fmt::format("group == {} ? {} : ", s, value(s));
    return text + value(kernel_.stages.size() - 1);
  }

  // An array with a value for each weight of the block's group.
  void member_by_weight(std::string_view type, const std::string& name,
                        const std::function<std::string(const Kernel&)>& value) {
    std::vector<std::string> each;
    for (int64_t w = 0; w < weights_; ++w)
      each.push_back(by_group([&](size_t s) { return value(kernel_.weights[s * weights_ + w]); }));
    member(type, name + "[T::WEIGHTS]", fmt::format("{{{}}}", fmt::join(each, ", ")));
  }

  // The tiles of rows that share a tile of weights are neighbours, so that they find it in L2.
  std::string find_place() {
    const int64_t row_tiles = divide_up(matmul_.rows, tiling_.rows);
    std::string text = fmt::format(
        "  const unsigned tile = blockIdx.x / T::BLOCKS;\n  unsigned group = 0, across = tile / {}u;\n", row_tiles);
    int64_t tiles = 0;
    for (size_t s = 0; s < kernel_.stages.size(); ++s) {
      const int64_t own = divide_up(columns_of(kernel_, kernel_.stages[s]), tiling_.columns);
      if (s + 1 < kernel_.stages.size())
        text += fmt::format("  if (group == {0} && across >= {1}u) ++group, across -= {1}u;\n", s, own);
      tiles += own;
    }
    result_.blocks = tiles * row_tiles * tiling_.blocks;
    member("unsigned", "group", "group");
    member("unsigned", "row", fmt::format("tile % {}u * T::ROWS", row_tiles));
    member("unsigned", "column", "across * T::COLUMNS");
    member("unsigned", "columns",
           by_group([&](size_t s) { return fmt::format("{}u", columns_of(kernel_, kernel_.stages[s])); }));
    return text;
  }

  std::string plain_weights() {
    member_by_weight("const Matrix*", "weights", [&](const Kernel& weight) {
      return matrix(weight.nodes[0].access, weight.sizes[0], tiling_.columns);
    });
    return "";
  }

  std::string unpacking() {
    constexpr int64_t kRegistersInFlight = 28;
    member("const Matrix* const*", "weights", "nullptr");
    std::vector<const Kernel*> twins;
    for (const Kernel& weight : kernel_.weights) twins.push_back(&weight);
    const auto name = [&](size_t n) {
      member_by_weight(type_of(twins[0]->nodes[n]), fmt::format("u{}", n),
                       [&](const Kernel& weight) { return parameter(weight.nodes[n]); });
      return fmt::format("u{}[w]", n);
    };
    const VectorCode code(twins, twins[0]->numel() / matmul_.depth, 8, buffers_, "u", {name, {}});
    const int64_t vectors = weights_ * tiling_.columns * tiling_.step * 8 / (32L * warps_.unpack);
    ahead_ = std::clamp<int64_t>(kRegistersInFlight / std::max<int64_t>(1, vectors * code.registers), 1, 4);
    return fmt::format(
        "  struct Packed {{\n{}  }};\n"
        "  __device__ __forceinline__ void request(unsigned w, unsigned row, unsigned column) const {{\n{}  }}\n"
        "  __device__ __forceinline__ void fetch(unsigned w, unsigned row, unsigned column, Packed& fields) const "
        "{{\n{}  }}\n"
        "  __device__ __forceinline__ Pack<unsigned, 4> unpack(unsigned w, const Packed& fields) const {{\n"
        "{}    return {{{{{}, {}, {}, {}}}}};\n  }}\n",
        code.fields, code.requests, code.loads, code.compute, code.pair(0), code.pair(2), code.pair(4), code.pair(6));
  }

  std::string epilogues() {
    std::string fields;
    std::string loads;
    std::string finish;
    for (size_t s = 0; s < kernel_.stages.size(); ++s) {
      const Kernel& stage = kernel_.stages[s];
      const std::string prefix = fmt::format("e{}_", s);
      const auto of_node = [&](size_t n) {
        return member(type_of(stage.nodes[n]), prefix + std::to_string(n), parameter(stage.nodes[n]));
      };
      const auto of_store = [&](size_t i) {
        const Access& access = stage.stores[i].access;
        return member(fmt::format("{}*", memory_type(access.dtype)), fmt::format("{}to{}", prefix, i), pointer(access));
      };
      const VectorCode code({&stage}, matmul_.rows, width_, buffers_, prefix, {of_node, of_store});
      fields += code.fields;
      loads += fmt::format("   if (group == {}) {{\n{}   }}\n", s, code.loads);
      finish += fmt::format("   if (group == {}) {{\n{}{}   }}\n", s, code.compute, code.stores);
    }
    return fmt::format(
        "  struct Loaded {{\n{}  }};\n"
        "  __device__ __forceinline__ void load(unsigned row, unsigned column, Loaded& fields) const {{\n{}  }}\n"
        "  __device__ __forceinline__ void finish(unsigned row, unsigned column, const Loaded& fields,\n"
        "                                         const Pack<float, T::VECTOR>* sums) const {{\n{}  }}\n",
        fields, loads, finish);
  }

  // Its operands are registers, so each width needs its own text.
  std::string wgmma() const {
    const int count = tiling_.columns / 2;
    std::vector<std::string> numbers;
    std::vector<std::string> operands;
    for (int i = 0; i < count; ++i) {
      numbers.push_back(fmt::format("%{}", i));
      operands.push_back(fmt::format("\"+f\"(sums[{}])", i));
    }
    return fmt::format(
        "  static __device__ __forceinline__ void wgmma(float (&sums)[{0}], unsigned long long a, unsigned long long "
        "b) {{\n"
        "    asm volatile(\"wgmma.mma_async.sync.aligned.m64n{1}k16.f32.{2}.{2} {{{3}}}, %{0}, %{4}, 1, 1, 1, 0, 0;\"\n"
        "                 : {5}\n                 : \"l\"(a), \"l\"(b));\n  }}\n",
        count, tiling_.columns, matmul_.input.dtype == DType::BF16 ? "bf16" : "f16", fmt::join(numbers, ", "),
        count + 1, fmt::join(operands, ", "));
  }

  std::string constants_of_tiling() const {
    return fmt::format(
        "struct T {{\n"
        "  static constexpr unsigned ALL_ROWS = {}, DEPTH = {}, PART = {}, PARTS = {}, WEIGHTS = {};\n"
        "  static constexpr unsigned ROWS = {}, COLUMNS = {}, STEP = {}, STAGES = {}, BLOCKS = {};\n"
        "  static constexpr unsigned WARP_ROWS = {}, WARP_COLUMNS = {}, MATH_WARPS = {}, COPY_WARPS = {}, UNPACK_WARPS "
        "= {};\n"
        "  static constexpr unsigned AHEAD = {}, VECTOR = {}, ITEMS = {}, ARRIVING_LANES = {};\n"
        "  static constexpr bool IS_BF16 = {}, READS_EARLY = {}, ROUNDS_PARTS = {};\n{}}};\n",
        matmul_.rows, matmul_.depth, matmul_.part, parts_of(matmul_), weights_, tiling_.rows, tiling_.columns,
        tiling_.step, tiling_.stages, tiling_.blocks, warps_.rows, warps_.columns, warps_.math, warps_.copy,
        warps_.unpack, ahead_, width_, items_, tiling_.has_wgmma ? 1 : 32, matmul_.input.dtype == DType::BF16,
        matmul_.reads_early, matmul_.rounds_parts, tiling_.has_wgmma ? wgmma() : "");
  }

  const Kernel& kernel_;
  const Matmul& matmul_;
  const Tiling& tiling_;
  std::span<const Buffer> buffers_;
  MatmulWarps warps_;
  int64_t weights_;  // of a stage
  int width_ = 1;    // of the epilogues' vectors
  int64_t items_;
  int64_t ahead_ = 1;
  std::vector<std::string> matrices_;
  std::vector<std::string> pointers_;
  std::vector<std::string> constants_;
  std::string members_;
  std::vector<std::string> values_;  // of the members
  CudaKernel result_;
};

}  // namespace

CudaKernel generate_matmul(const Kernel& kernel, std::span<const Buffer> buffers) {
  return MatmulGenerator(kernel, buffers).generate();
}

}  // namespace respool
