#include "plan/listing.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/add_once.h"
#include "kernels/cuda/codegen.h"

namespace respool {
namespace {

std::string_view listed(DType dtype) {
  constexpr std::array kNames = {"bool", "u8",  "i8",   "i16", "i32", "i64",  "e4m3",
                                 "e5m2", "f16", "bf16", "f32", "f64", "other"};
  static_assert(kNames.size() == static_cast<size_t>(DType::Other) + 1);
  return kNames[static_cast<size_t>(dtype)];
}

std::string_view listed(Opcode code) {
  constexpr std::array kNames = {"load",       "constant",
                                 "cast",       "select",
                                 "add",        "sub",
                                 "mul",        "div",
                                 "neg",        "abs",
                                 "sqrt",       "equal",
                                 "not_equal",  "less",
                                 "less_equal", "and",
                                 "or",         "xor",
                                 "shift_left", "shift_right",
                                 "round",      "floor",
                                 "fma",        "max",
                                 "min",        "rsqrt",
                                 "exp",        "log",
                                 "sin",        "cos",
                                 "tanh",       "erf",
                                 "quick_exp2", "quick_reciprocal",
                                 "matmul_sum"};
  static_assert(kNames.size() == static_cast<size_t>(Opcode::MatmulSum) + 1);
  return kNames.at(static_cast<size_t>(code));
}

std::string_view listed(Reduction::Method method) {
  constexpr std::array kNames = {"none",          "sum",          "sum_of_squares", "max",         "max_or_nan",
                                 "layer_moments", "lerp_moments", "group_moments",  "cascade_sum", "cascade_moments"};
  static_assert(kNames.size() == static_cast<size_t>(Reduction::Method::CascadeMoments) + 1);
  return kNames.at(static_cast<size_t>(method));
}

std::string listed(const View& view) {
  if (view.buffer < 0) return "_";
  std::string text = fmt::format("b{}:{}[{}]", view.buffer, listed(view.dtype), fmt::join(view.sizes, ","));
  if (view.strides != contiguous_strides(view.sizes)) text += fmt::format("{{{}}}", fmt::join(view.strides, ","));
  return view.offset == 0 ? text : fmt::format("{}+{}", text, view.offset);
}

std::string listed(const Access& access) {
  return fmt::format("p{}{{{}}}+{}", access.buffer, fmt::join(access.strides, ","), access.offset);
}

std::string listed(const Node& node) {
  if (node.code == Opcode::Load) return "load " + listed(node.access);
  if (node.code == Opcode::Constant) {
    if (node.dtype == DType::F32) return fmt::format("{}", std::bit_cast<float>(static_cast<uint32_t>(node.bits)));
    if (node.dtype == DType::F64) return fmt::format("{}", std::bit_cast<double>(node.bits));
    return fmt::format("{:#x}", node.bits);
  }
  const auto end = std::find(node.in.begin(), node.in.end(), -1);
  return fmt::format("{}(v{})", listed(node.code), fmt::join(node.in.begin(), end, ", v"));
}

std::string listed(const std::vector<BufferId>& buffers) {
  return buffers.empty() ? "" : fmt::format("b{}", fmt::join(buffers, ", b"));
}

std::string listed(const Kernel& kernel, const std::string& indent) {
  std::string text = fmt::format("{}for each {} of [{}]:\n", indent, kernel.stages.empty() ? "index" : "row",
                                 fmt::join(kernel.sizes, ", "));
  for (size_t i = 0; i < kernel.nodes.size(); ++i) {
    text += fmt::format("{}  v{}: {} = {}\n", indent, i, listed(kernel.nodes[i].dtype), listed(kernel.nodes[i]));
  }
  for (const Store& store : kernel.stores) {
    std::string value = fmt::format("v{}", store.node);
    if (const Reduction& rows = kernel.reduction) {
      value = fmt::format("{}({}, over rows of {})[{}]", listed(rows.method), value, rows.length, store.statistic);
    }
    text += fmt::format("{}  store {} = {}\n", indent, listed(store.access), value);
  }
  for (const Kernel& stage : kernel.stages) text += listed(stage, indent + "  ");
  return text;
}

class Lister {
 public:
  explicit Lister(const OpWords& words) : words_(words) {}

  std::vector<ListedFile> run(const Tape& tape, PlanOptions options, const Plan& in_use) {
    add("tape", "", {.tape = tape});
    options.after_pass = [&](std::string_view pass, const Tape& now, const Plan& plan) {
      add(pass, "", {now, plan.prologue, plan.steps});
    };
    make_plan(tape, options);
    for (const Step& step : in_use.steps) add_source(step, in_use.tape, in_use.extents);
    add("schedule", "After mark_host_steps, schedule and place_scratch. A graph may use one stream for all.", in_use);
    files_.insert(files_.end(), kernels_.begin(), kernels_.end());
    return std::move(files_);
  }

 private:
  std::string op_line(const Op& op) const {
    std::vector<std::string> args;
    std::vector<std::string> results;
    args.reserve(op.args.size());
    results.reserve(op.results.size());
    for (const View& view : op.args) args.push_back(listed(view));
    for (const View& view : op.results) results.push_back(listed(view));
    std::string notes = words_.where(op.site);
    for (const int arg : op.written) notes += fmt::format(", writes b{}", op.args[arg].buffer);
    if (op.traits.random) notes += ", random";
    if (op.traits.host_read) notes += ", read by Python";
    if (notes.starts_with(", ")) notes.erase(0, 2);
    return fmt::format("{}{}{}({}){}{}", fmt::join(results, ", "), results.empty() ? "" : " = ", op.name,
                       words_.arguments(op, args), notes.empty() ? "" : "  # ", notes);
  }

  std::string step_lines(const Plan& plan, size_t index) const {
    const Step& step = plan.steps[index];
    std::string text;
    if (!plan.parallel.empty()) {
      const ScheduledStep& slot = plan.parallel[index];
      if (!slot.releases.empty()) text += fmt::format("      free {}\n", listed(slot.releases));
      if (!slot.waits.empty()) text += fmt::format("      wait for {}\n", fmt::join(slot.waits, ", "));
    }
    text += fmt::format("{:4}  ", index);
    if (!plan.parallel.empty())
      text += step.on_host ? "host    " : fmt::format("stream {}  ", plan.parallel[index].stream);
    if (!step.kernel) return text + op_line(plan.tape.ops[step.op]) + '\n';
    text += fmt::format("{} = fused({})", listed(step.kernel->writes()), listed(step.kernel->reads()));
    text += sources_.empty() ? "\n" : fmt::format("  # {}\n", sources_[index]);
    for (const int op : step.kernel->ops) text += fmt::format("        | {}\n", op_line(plan.tape.ops[op]));
    return text;
  }

  void add(std::string_view pass, std::string_view note, const Plan& plan) {
    constexpr std::array kKinds = {"input", "state", "constant", "temporary"};
    const Tape& tape = plan.tape;
    std::string text = fmt::format("# {}: {} ops", pass, tape.ops.size());
    if (!plan.steps.empty()) text += fmt::format(" in {} steps", plan.steps.size());
    text += fmt::format("\n# b7:f32[2,3]{{1,2}}+4 is buffer 7 with these sizes, strides and offset.\n{}{}\n",
                        note.empty() ? "" : "# ", note);
    if (!plan.prologue.ops.empty()) text += "once:\n";
    for (const Op& op : plan.prologue.ops) text += fmt::format("      {}\n", op_line(op));
    text += "each call:\n";
    std::vector<bool> used(tape.buffers.size());
    for (size_t i = 0; i < (plan.steps.empty() ? tape.ops.size() : plan.steps.size()); ++i) {
      text += plan.steps.empty() ? fmt::format("{:4}  {}\n", i, op_line(tape.ops[i])) : step_lines(plan, i);
      const Step step = plan.steps.empty() ? Step{static_cast<int>(i)} : plan.steps[i];
      for (const BufferId buffer : step.touches(tape)) used[buffer] = true;
    }
    text += "\nbuffers:\n";
    for (size_t b = 0; b < used.size(); ++b) {
      if (!used[b]) continue;
      const Buffer& buffer = tape.buffers[b];
      const std::string device =
          buffer.device.is_cpu()
              ? "cpu"
              : fmt::format("{}:{}", buffer.device.is_cuda() ? "cuda" : "device", int{buffer.device.index});
      text += fmt::format("  b{}: {}, {} bytes on {}{}\n", b, kKinds[static_cast<size_t>(buffer.kind)], buffer.bytes,
                          device, buffer.escapes ? ", returned" : "");
    }
    files_.push_back({fmt::format("{}_{}.txt", files_.size(), pass), std::move(text)});
  }

  void add_source(const Step& step, const Tape& tape, Extents extents) {
    if (!step.kernel) {
      sources_.emplace_back();
      return;
    }
    const bool on_gpu = tape.buffers[step.kernel->writes()[0]].device.is_cuda();
    const std::string source =
        on_gpu ? generate_cuda(*step.kernel, tape.buffers, extents).source : list_kernel(*step.kernel);
    const auto [place, is_new] =
        names_.try_emplace(source, fmt::format("kernels/{}.{}", names_.size(), on_gpu ? "cu" : "txt"));
    if (is_new) kernels_.push_back({place->second, source});
    sources_.push_back(place->second);
  }

  const OpWords& words_;
  std::vector<ListedFile> files_;
  std::vector<ListedFile> kernels_;
  std::map<std::string, std::string> names_;  // of the kernels' files, by their text
  std::vector<std::string> sources_;          // by step of the plan in use
};

}  // namespace

std::vector<ListedFile> list_passes(const Tape& tape, PlanOptions options, const Plan& in_use, const OpWords& words) {
  return Lister(words).run(tape, std::move(options), in_use);
}

std::string list_kernel(Kernel kernel) {
  std::vector<BufferId> buffers;
  kernel.for_each_access([&](Access& access) {
    add_once(buffers, access.buffer);
    access.buffer = static_cast<BufferId>(std::ranges::find(buffers, access.buffer) - buffers.begin());
  });
  return "# p1{3,1}+4 is the kernel's pointer 1, with a stride for each index and an offset.\n" + listed(kernel, "");
}

}  // namespace respool
