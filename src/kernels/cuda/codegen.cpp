#include "kernels/cuda/codegen.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cuda/kernel_cache.h"
#include "kernels/cuda/accesses.h"
#include "kernels/cuda/attention_code.h"
#include "kernels/cuda/cluster.h"
#include "kernels/cuda/math.h"
#include "kernels/cuda/matmul_code.h"
#include "kernels/cuda/reducer.h"

namespace respool {
namespace {

class Generator {
 public:
  Generator(const CudaLayout& layout, std::span<const Buffer> buffers, std::set<BufferId> elided, Extents extents)
      : layout_(layout), extents_(extents), memory_(layout, buffers, std::move(elided), body_) {}

  CudaKernel generate() {
    if (layout_.prefetch && !in_cluster()) prefetches_ = block_prefetches(*layout_.prefetch);
    if (layout_.loads_early) load_early();
    for (size_t stage = 0; stage < layout_.stages.size(); ++stage) {
      if (!layout_.stages[stage].kernel.reduction) {
        emit_pointwise(stage);
      } else {
        in_cluster() ? emit_cluster_reduction() : emit_reduction(stage);
        store_statistics(stage);
      }
    }
    const std::string start = opening();
    std::vector<std::string> parameters;
    memory_.add_parameters(parameters, result_);
    parameters.insert(parameters.end(), constants_.begin(), constants_.end());
    parameters.emplace_back("bool leads");
    result_.constants.push_back(0);
    result_.threads = layout_.threads();
    result_.blocks = divide_up(product(layout_.rows), layout_.rows_per_block()) * layout_.blocks;
    result_.source = cuda_prelude();
    if (shared_floats_ > 0 || in_cluster()) result_.source += cuda_reducer_prelude();
    std::string attributes = fmt::format("__launch_bounds__({})", result_.threads);
    if (in_cluster()) {
      result_.source.append(cuda_cluster_instructions()).append(cuda_cluster_prelude());
      attributes = fmt::format("__cluster_dims__({}, 1, 1) __launch_bounds__({}, {})", layout_.blocks, result_.threads,
                               cluster_residents(layout_));
    }
    result_.source += fmt::format("extern \"C\" __global__ void {} {}({}) {{\n{}{}}}\n", attributes, cuda::kEntryPoint,
                                  fmt::join(parameters, ", "), start, body_);
    return std::move(result_);
  }

  const std::set<BufferId>& missed() const { return memory_.missed(); }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    body_ += "  " + fmt::format(format, std::forward<Args>(args)...) + "\n";
  }

  bool in_cluster() const { return layout_.blocks > 1; }

  // A count of rows, or a stride between them.
  std::string extent_of(int64_t value) {
    if (extents_ == Extents::Fixed) return fmt::format("{}u", value);
    std::string name = fmt::format("c{}", constants_.size());
    constants_.push_back(fmt::format("{} {}", memory_.index_type(), name));
    result_.constants.push_back(value);
    return name;
  }

  // Finds the thread's row and its place in it.
  std::string opening() {
    const char* index = memory_.index_type();
    const int64_t rows_per_block = layout_.rows_per_block();
    const std::string slot = rows_per_block == 1 ? "0" : fmt::format("threadIdx.x / {}u", layout_.team);
    std::string text;
    if (in_cluster()) {
      text = fmt::format("  {} reducer0;\n  const unsigned t = reducer0.place<{}>(), first = 0;\n",
                         cluster_reducer(layout_), layout_.stages.back().vector_width);
      text += fmt::format("  {} rest = blockIdx.x / {}u;\n", index, layout_.blocks);
    } else {
      text = fmt::format("  const unsigned t = threadIdx.x{}, first = 0;\n",
                         rows_per_block == 1 ? "" : fmt::format(" % {}u", layout_.team));
      text += fmt::format("  {0} rest = ({0})blockIdx.x * {1} + {2};\n", index, rows_per_block, slot);
    }
    text += prefetches_ + "  if (leads) let_next_kernel_start();\n  wait_for_earlier_kernels();\n";
    if (rows_per_block > 1) text += fmt::format("  if (rest >= {}) return;\n", extent_of(product(layout_.rows)));
    for (size_t d = layout_.rows.size(); d-- > 1;) {
      text += fmt::format("  const {0} i{1} = rest % {2}; rest /= {2};\n", index, d, extent_of(layout_.rows[d]));
    }
    if (!layout_.rows.empty()) text += fmt::format("  const {} i0 = rest;\n", index);
    if (shared_floats_ > 0) {
      text += fmt::format("  __shared__ Pack<float, 8> rows[{}][{}];\n  float* const row = rows[{}][0].at;\n",
                          rows_per_block, (shared_floats_ + 7) / 8, slot);
    }
    return text + memory_.pointer_set_up([&](int64_t stride) { return extent_of(stride); });
  }

  // The first blocks, for whose rows no other asks, ask for their own while the kernel before this one ends.
  std::string block_prefetches(const Prefetch& prefetch) {
    const Access& load = layout_.stages[0].kernel.nodes[prefetch.node].access;
    return fmt::format(
        "  if (rest < {0}u && t == 0) prefetch({1} + rest * {2}u, {3});\n"
        "  if (rest < {4}u && t == {5}) prefetch({1} + (rest + {0}u) * {2}u, {3});\n",
        prefetch.rows_ahead, memory_.start_of(load), prefetch.row_bytes / size_of(load.dtype), prefetch.row_bytes,
        product(layout_.rows) - prefetch.rows_ahead, layout_.team - 1);
  }

  // A load that waits for a reduction can add its whole latency.
  void load_early() {
    std::set<BufferId> written;
    for (size_t stage = 0; stage < layout_.stages.size(); ++stage) {
      memory_.load(stage, written);
      for (BufferId buffer : layout_.stages[stage].kernel.writes()) written.insert(buffer);
    }
  }

  // The values of each node.
  std::vector<ElementValues> emit_nodes(size_t stage) {
    const CudaStage& current = layout_.stages[stage];
    const std::vector<Node>& nodes = current.kernel.nodes;
    const int64_t count = current.trips * current.vector_width;
    memory_.load(stage);
    std::vector<ElementValues> values;
    for (size_t n = 0; n < nodes.size(); ++n) {
      const Node& node = nodes[n];
      ElementValues& names = values.emplace_back(count, fmt::format("c{}", constants_.size()));
      if (node.code == Opcode::Constant) {
        constants_.push_back(fmt::format("{} {}", register_type(node.dtype), names[0]));
        result_.constants.push_back(node.bits);
        continue;
      }
      std::map<std::string, std::string> named;  // what a vector's elements have in common is computed once
      for (int64_t i = 0; i < count; ++i) {
        const auto operand = [&](size_t k) { return node.in[k] < 0 ? "" : values[node.in[k]][i]; };
        const std::string expression =
            node.code == Opcode::Load
                ? memory_.value(stage, node.access, i / current.vector_width, i % current.vector_width)
                : cuda_expression(node, nodes[node.in[0]].dtype, {operand(0), operand(1), operand(2)});
        const auto [known, is_new] = named.try_emplace(expression, fmt::format("v{}_{}_{}", stage, n, i));
        names[i] = known->second;
        if (!is_new) continue;
        line("const {} {} = {};", register_type(node.dtype), names[i], expression);
        if (node.code == Opcode::Cast && node.dtype == DType::BF16) memory_.note_rounding(names[i], operand(0));
      }
    }
    return values;
  }

  void emit_pointwise(size_t stage) {
    const CudaStage& current = layout_.stages[stage];
    if (current.rounds > 1) {
      memory_.order_before(stage);
      body_ += "#pragma unroll 2\n";
      line("for (unsigned first = 0; first + t < {}u; first += {}u) {{", current.units, current.trips * layout_.team);
    }
    const std::vector<ElementValues> values = emit_nodes(stage);
    std::vector<ElementValues> stored;
    for (const Store& store : current.kernel.stores) stored.push_back(values[store.node]);
    memory_.store(stage, stored);
    if (current.rounds > 1) line("}}");
  }

  void emit_cluster_reduction() {
    const std::vector<Node>& nodes = layout_.stages[0].kernel.nodes;
    const DType dtype = nodes[0].dtype;
    const std::string loaded = to_register(dtype, "x");
    const std::string row = memory_.keep_row();
    // Each round of the last stage would otherwise wait for its own load from these.
    const std::vector<CudaMemory::Table> tables = memory_.tables();
    for (const CudaMemory::Table& table : tables) {
      line("const {0} {1}_item = threadIdx.x < {2} ? {1}[threadIdx.x] : 0;", memory_type(table.dtype), table.pointer,
           table.length);
    }
    line("reducer0.start({});", row);
    if (layout_.prefetch) {
      const int64_t ahead = layout_.prefetch->rows_ahead;
      line("if (blockIdx.x < {}u) reducer0.prefetch_share({} + {});", (product(layout_.rows) - ahead) * layout_.blocks,
           row, ahead * layout_.stages[0].kernel.reduction.length);
    }
    for (const CudaMemory::Table& table : tables) {
      const int64_t vector_width = 16 / size_of(table.dtype);
      line("__shared__ Pack<{}, {}> {}_copy[{}];", memory_type(table.dtype), vector_width, table.pointer,
           divide_up(table.length, vector_width));
      line("{0} = {0}_copy[0].at;", table.pointer);
      line("if (threadIdx.x < {1}) {0}[threadIdx.x] = {0}_item;", table.pointer, table.length);
    }
    line("const State r0 = reducer0.reduce([]({} x) {{ return {}; }});", memory_type(dtype),
         nodes.size() == 1 ? loaded : cuda_expression(nodes[1], dtype, {loaded}));
    result_.shared_bytes = cluster_shared_bytes(layout_);
  }

  void emit_reduction(size_t stage) {
    const CudaStage& current = layout_.stages[stage];
    const Reduction& reduction = current.kernel.reduction;
    const int64_t units_a_round = current.trips * layout_.team;
    const int64_t chunk = std::min(reduction.length, units_a_round * current.vector_width);
    shared_floats_ = std::max(shared_floats_, chunk);
    line("{} reducer{};", cuda_reducer(reduction, layout_.team), stage);
    if (current.rounds > 1)
      line("for (unsigned first = 0; first < {}u; first += {}u) {{", current.units, units_a_round);
    const ElementValues values = emit_nodes(stage)[current.kernel.stores[0].node];
    if (current.rounds > 1) memory_.barrier();  // the round before has been read
    for (int64_t trip = 0; trip < current.trips; ++trip) {
      const auto first = values.begin() + trip * current.vector_width;
      line("{0}((Pack<float, {1}>*)row)[t + {2}] = Pack<float, {1}>{{{{{3}}}}};", memory_.guard(stage, trip),
           current.vector_width, trip * layout_.team, fmt::join(first, first + current.vector_width, ", "));
    }
    memory_.barrier();
    line("reducer{}.add<{}>(row, {} - first * {}, t);", stage, chunk, reduction.length, current.vector_width);
    if (current.rounds > 1) line("}}");
    line("const State r{0} = reducer{0}.finish(t);", stage);
  }

  void store_statistics(size_t stage) {
    std::vector<ElementValues> stored;
    for (const Store& store : layout_.stages[stage].kernel.stores)
      stored.push_back({fmt::format("r{}.s{}", stage, store.statistic)});
    memory_.store(stage, stored);
  }

  const CudaLayout& layout_;
  Extents extents_;
  std::string prefetches_;
  std::string body_;
  CudaMemory memory_;
  std::vector<std::string> constants_;
  int64_t shared_floats_ = 0;  // a row
  CudaKernel result_;
};

}  // namespace

CudaKernel generate_cuda(Kernel kernel, std::span<const Buffer> buffers, Extents extents) {
  if (kernel.matmul) return generate_matmul(kernel, buffers);
  if (kernel.attention) return generate_attention(kernel);
  std::set<BufferId> elided(kernel.locals.begin(), kernel.locals.end());
  CudaLayout layout = arrange_for_cuda(std::move(kernel), buffers);
  if (extents == Extents::Variable) layout.prefetch.reset();  // its distance depends on the number of rows
  Generator first(layout, buffers, elided, extents);
  CudaKernel result = first.generate();
  if (first.missed().empty()) return result;
  for (BufferId buffer : first.missed()) elided.erase(buffer);
  return Generator(layout, buffers, elided, extents).generate();
}

}  // namespace respool
