#include "kernels/cuda_source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cuda/kernel_cache.h"
#include "kernels/cuda_math.h"
#include "kernels/cuda_memory.h"
#include "kernels/cuda_reducer.h"

namespace respool {
namespace {

class Generator {
 public:
  Generator(const CudaLayout& layout, std::span<const Buffer> buffers, std::set<BufferId> elided)
      : layout_(layout), memory_(layout, buffers, std::move(elided), body_) {}

  CudaKernel generate() {
    if (layout_.is_sparse() && layout_.stages.size() > 1) load_early();
    for (size_t stage = 0; stage < layout_.stages.size(); ++stage) {
      layout_.stages[stage].kernel.reduction ? emit_reduction(stage) : emit_pointwise(stage);
    }
    std::vector<std::string> parameters;
    memory_.add_parameters(parameters, result_);
    parameters.insert(parameters.end(), constants_.begin(), constants_.end());
    result_.threads = layout_.rows_per_block() * layout_.team;
    result_.blocks = (product(layout_.rows) + layout_.rows_per_block() - 1) / layout_.rows_per_block();
    result_.source = fmt::format("{}{}extern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n{}{}}}\n",
                                 cuda_prelude(), shared_floats_ > 0 ? cuda_reducer_prelude() : "", result_.threads,
                                 cuda::kEntryPoint, fmt::join(parameters, ", "), opening(), body_);
    return std::move(result_);
  }

  const std::set<BufferId>& missed() const { return memory_.missed(); }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    body_ += "  " + fmt::format(format, std::forward<Args>(args)...) + "\n";
  }

  // Finds the thread's row and its place in it.
  std::string opening() const {
    const char* index = memory_.index_type();
    const int64_t rows_per_block = layout_.rows_per_block();
    const std::string slot = rows_per_block == 1 ? "0" : fmt::format("threadIdx.x / {}u", layout_.team);
    std::string text = fmt::format("  const unsigned t = threadIdx.x{}, first = 0;\n",
                                   rows_per_block == 1 ? "" : fmt::format(" % {}u", layout_.team));
    text += fmt::format("  {0} rest = ({0})blockIdx.x * {1} + {2};\n", index, rows_per_block, slot);
    text += "  wait_for_earlier_kernels();\n";
    if (rows_per_block > 1) text += fmt::format("  if (rest >= {}u) return;\n", product(layout_.rows));
    for (size_t d = layout_.rows.size(); d-- > 1;) {
      text += fmt::format("  const {0} i{1} = rest % {2}u; rest /= {2}u;\n", index, d, layout_.rows[d]);
    }
    if (!layout_.rows.empty()) text += fmt::format("  const {} i0 = rest;\n", index);
    if (shared_floats_ > 0) {
      text += fmt::format("  __shared__ Pack<float, 8> rows[{}][{}];\n  float* const row = rows[{}][0].at;\n",
                          rows_per_block, (shared_floats_ + 7) / 8, slot);
    }
    return text + memory_.pointer_set_up();
  }

  // With few threads, a load that waits for a reduction adds its whole latency.
  void load_early() {
    std::set<BufferId> written;
    for (size_t stage = 0; stage < layout_.stages.size(); ++stage) {
      memory_.load(stage, written);
      for (BufferId buffer : layout_.stages[stage].kernel.writes()) written.insert(buffer);
    }
  }

  // The values of each node.
  std::vector<LaneValues> emit_nodes(size_t stage) {
    const CudaStage& current = layout_.stages[stage];
    const std::vector<Node>& nodes = current.kernel.nodes;
    const int64_t count = current.trips * current.lanes;
    memory_.load(stage);
    std::vector<LaneValues> values;
    for (size_t n = 0; n < nodes.size(); ++n) {
      const Node& node = nodes[n];
      LaneValues& names = values.emplace_back(count, fmt::format("c{}", constants_.size()));
      if (node.code == Opcode::Constant) {
        constants_.push_back(fmt::format("{} {}", register_type(node.dtype), names[0]));
        result_.constants.push_back(node.bits);
        continue;
      }
      for (int64_t i = 0; i < count; ++i) {
        const auto operand = [&](size_t k) { return node.in[k] < 0 ? "" : values[node.in[k]][i]; };
        names[i] = fmt::format("v{}_{}_{}", stage, n, i);
        line("const {} {} = {};", register_type(node.dtype), names[i],
             node.code == Opcode::Load
                 ? memory_.value(stage, node.access, i / current.lanes, i % current.lanes)
                 : cuda_expression(node, nodes[node.in[0]].dtype, {operand(0), operand(1), operand(2)}));
      }
    }
    return values;
  }

  void emit_pointwise(size_t stage) {
    const std::vector<LaneValues> values = emit_nodes(stage);
    std::vector<LaneValues> stored;
    for (const Store& store : layout_.stages[stage].kernel.stores) stored.push_back(values[store.node]);
    memory_.store(stage, stored);
  }

  void emit_reduction(size_t stage) {
    const CudaStage& current = layout_.stages[stage];
    const Reduction& reduction = current.kernel.reduction;
    const int64_t units_a_round = current.trips * layout_.team;
    const int64_t chunk = std::min(reduction.length, units_a_round * current.lanes);
    shared_floats_ = std::max(shared_floats_, chunk);
    line("{} reducer{};", cuda_reducer(reduction, layout_.team), stage);
    if (layout_.rounds > 1)
      line("for (unsigned first = 0; first < {}u; first += {}u) {{", current.units, units_a_round);
    const LaneValues values = emit_nodes(stage)[current.kernel.stores[0].node];
    if (layout_.rounds > 1) memory_.barrier();  // the round before has been read
    for (int64_t trip = 0; trip < current.trips; ++trip) {
      const auto lanes = values.begin() + trip * current.lanes;
      line("{0}((Pack<float, {1}>*)row)[t + {2}] = Pack<float, {1}>{{{{{3}}}}};", memory_.guard(stage, trip),
           current.lanes, trip * layout_.team, fmt::join(lanes, lanes + current.lanes, ", "));
    }
    memory_.barrier();
    line("reducer{}.add<{}>(row, {} - first * {}, t);", stage, chunk, reduction.length, current.lanes);
    if (layout_.rounds > 1) line("}}");
    line("const State r{0} = reducer{0}.finish(t);", stage);
    std::vector<LaneValues> stored;
    for (const Store& store : current.kernel.stores) stored.push_back({fmt::format("r{}.s{}", stage, store.statistic)});
    memory_.store(stage, stored);
  }

  const CudaLayout& layout_;
  std::string body_;
  CudaMemory memory_;
  std::vector<std::string> constants_;
  int64_t shared_floats_ = 0;  // a row
  CudaKernel result_;
};

}  // namespace

CudaKernel generate_cuda(Kernel kernel, std::span<const Buffer> buffers) {
  std::set<BufferId> elided(kernel.locals.begin(), kernel.locals.end());
  const CudaLayout layout = arrange_for_cuda(std::move(kernel));
  Generator first(layout, buffers, elided);
  CudaKernel result = first.generate();
  if (first.missed().empty()) return result;
  for (BufferId buffer : first.missed()) elided.erase(buffer);
  return Generator(layout, buffers, elided).generate();
}

}  // namespace respool
