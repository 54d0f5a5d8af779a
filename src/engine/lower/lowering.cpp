#include "engine/lower/lowering.h"

#include <algorithm>

#include "base/names.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/tensors.h"
#include "engine/lower/exactness.h"
#include "kernels/cpu/interpreter.h"
#include "kernels/space.h"

namespace respool {
namespace {

constexpr size_t kMaxParts = 4;  // of a concatenation; ATen copies any number in one launch

bool is_usable(const Kernel& kernel, Device device) {
  return is_race_free(kernel) && (device.is_cuda() || runs_on_cpu(kernel));
}

bool is_complex(const View& view) {
  return torch_type(view) == at::kComplexFloat || torch_type(view) == at::kComplexDouble;
}

// The device, if all of the op's tensors are on one that has kernels, are not empty and have types that those know.
std::optional<Device> kernel_device(const Tape& tape, const Op& op) {
  const std::vector<BufferId> writes = op.writes();
  if (writes.empty()) return std::nullopt;
  const Device device = tape.buffers[writes[0]].device;
  const auto fits = [&](const View& view) {
    const Buffer& buffer = tape.buffers[view.buffer];
    return buffer.device == device && (view.dtype != DType::Other || is_complex(view)) && view.numel() > 0 &&
           buffer.alignment >= view.item_size;
  };
  const bool has_result = !op.results.empty() && op.results[0].buffer >= 0;
  if (!std::all_of(op.args.begin(), op.args.end(), fits) || (has_result && !fits(op.results[0]))) return std::nullopt;
  return device.is_cuda() || device.is_cpu() ? std::optional(device) : std::nullopt;
}

// Overloads that take other arguments than the formula of their name expects.
bool has_other_form(const Op& op) {
  const AtenCall& call = aten_call(op);
  const auto& arguments = call.handle.schema().arguments();
  return std::any_of(arguments.begin(), arguments.end(), [](const c10::Argument& a) { return a.is_out(); }) ||
         argument(call.handle, call.arguments, "rounding_mode") || argument(call.handle, call.arguments, "names");
}

// A fused kernel stores every element, and those that the mask leaves out may be another thread's to write.
bool writes_state_through_mask(const Tape& tape, const Op& op) {
  return op.name.starts_with("masked_") && !op.written.empty() &&
         tape.buffers[op.args[op.written[0]].buffer].is_external();
}

// ATen's CUDA kernels take other paths, in other orders, for data that is not aligned.
bool is_aligned(const Tape& tape, const Op& op) {
  return std::all_of(op.args.begin(), op.args.end(), [&](const View& view) {
    return tape.buffers[view.buffer].alignment >= 16 && view.begin_byte() % 16 == 0;
  });
}

const Formula* formula_for(const Op& op, std::string_view name) {
  if (std::any_of(op.args.begin(), op.args.end(), is_complex) || (!op.results.empty() && is_complex(op.results[0]))) {
    return find_complex_formula(name);
  }
  const bool is_copy = is_one_of(name, {"_to_copy", "copy", "clone"}) && op.args.size() == op.written.size() + 1;
  const DType to = op.written.empty() ? (op.results.empty() ? DType::Other : op.results[0].dtype) : op.args[0].dtype;
  if (is_copy) {
    const DType from = op.args.back().dtype;
    if (is_fp8(to) ? from != to : is_integer(to) && (is_float(from) || is_fp8(from))) return &narrowing_formula();
  } else if (is_fp8(to) || std::ranges::any_of(op.args, is_fp8, &View::dtype)) {
    return nullptr;
  }
  const Formula* formula = find_formula(name);
  return formula ? formula : find_row_formula(name);
}

// Neighbours that were split off one tensor become one part again.
std::vector<View> rejoined(const std::vector<View>& parts, size_t dim) {
  std::vector<View> joined = {parts[0]};
  for (const View& part : std::span(parts).subspan(1)) {
    View& before = joined.back();
    View next = before;
    next.offset += before.sizes[dim] * before.strides[dim];
    next.sizes[dim] = part.sizes[dim];
    if (next == part) {
      before.sizes[dim] += part.sizes[dim];
    } else {
      joined.push_back(part);
    }
  }
  return joined;
}

// A copy for each part, into its slice of the result.
std::vector<Kernel> lower_concatenation(const Op& op, bool stacks, Device device) {
  const AtenCall& call = aten_call(op);
  if (!call.arguments[1].isInt()) return {};
  View slice = op.results[0];
  const auto rank = std::ssize(slice.sizes);
  const int64_t dim = (call.arguments[1].toInt() + rank) % rank;
  const int64_t stride = slice.strides[dim];
  if (stacks) slice.strides.erase(slice.strides.begin() + dim);

  std::vector<View> parts;
  for (int arg : call.holes[0].args) parts.push_back(op.args[arg]);
  if (!stacks) parts = rejoined(parts, dim);
  if (parts.size() > kMaxParts) return {};

  std::vector<Kernel> kernels;
  for (const View& source : parts) {
    if (source.dtype != slice.dtype || is_complex(slice)) return {};
    slice.sizes = source.sizes;
    KernelBuilder builder(slice.sizes);
    builder.store(slice, builder.load(source));
    kernels.push_back(builder.finish());
    if (!is_usable(kernels.back(), device)) return {};
    slice.offset += stride * (stacks ? 1 : source.sizes[dim]);
  }
  return kernels;
}

Reduction first_reduction(const std::vector<Kernel>& kernels) {
  const auto found = std::ranges::find_if(kernels, [](const Kernel& kernel) { return !!kernel.reduction; });
  return found == kernels.end() ? Reduction() : found->reduction;
}

std::string_view formula_name(const Op& op) {
  std::string_view name = base_name(aten_call(op).handle);
  if (name.ends_with('_') && !name.starts_with("__")) name.remove_suffix(1);
  return name;
}

bool is_concatenation(std::string_view name) { return name == "cat" || name == "stack"; }

}  // namespace

bool may_fuse(const Tape& tape, const Op& op) {
  const std::string_view name = formula_name(op);
  return (is_concatenation(name) || formula_for(op, name)) && kernel_device(tape, op) && !op.traits.host_read &&
         !op.traits.may_raise && !has_other_form(op) && !writes_state_through_mask(tape, op);
}

std::optional<Lowered> lower_op(const Op& op, const Formula& formula, Device device, int variant,
                                std::vector<Buffer>& buffers) {
  try {
    Operands operands(op, device, variant, buffers);
    if (formula.whole) {
      formula.whole(operands);
    } else {
      operands.kernel.store(operands.result(), formula.element(operands));
    }
    std::vector<Kernel> kernels = operands.finish();
    for (const Kernel& kernel : kernels) Operands::require(is_usable(kernel, device));
    return Lowered{std::move(kernels), operands.choices()};
  } catch (const NotLowerable&) {
    return std::nullopt;
  }
}

Lowerings lower(Tape& tape, FailedTrials& failed, const std::function<void(const Lowerings&)>& expect) {
  std::vector<bool> used(tape.buffers.size());
  for (const Op& op : tape.ops) {
    for (BufferId b : op.reads()) used[b] = true;
  }
  const auto is_wanted = [&](const View& v) {
    return v.buffer >= 0 && (used[v.buffer] || tape.buffers[v.buffer].escapes);
  };

  Lowerings lowerings(tape.ops.size());
  std::vector<Candidate> candidates;
  std::vector<bool> holds_magnitudes(tape.buffers.size());
  for (size_t i = 0; i < tape.ops.size(); ++i) {
    const Op& op = tape.ops[i];
    // Whether 0 or -0 is the largest depends on ATen's order.
    const bool may_tie = op.name == "amax" && !holds_magnitudes[op.args[0].buffer];
    for (BufferId b : op.writes()) holds_magnitudes[b] = op.name == "abs";
    if (may_tie) continue;
    const std::optional<Device> device = may_fuse(tape, op) ? kernel_device(tape, op) : std::nullopt;
    if (!device) continue;
    const std::string_view name = formula_name(op);
    if (is_concatenation(name)) lowerings[i] = lower_concatenation(op, name == "stack", *device);
    const Formula* formula = formula_for(op, name);
    if (!formula) continue;
    const bool has_more = op.results.size() > 1 && std::any_of(op.results.begin() + 1, op.results.end(), is_wanted);
    if (formula->whole ? device->is_cuda() && !is_aligned(tape, op) : has_more) continue;
    const size_t buffers = tape.buffers.size();
    if (auto lowered = lower_op(op, *formula, *device, 0, tape.buffers)) {
      lowerings[i] = std::move(lowered->kernels);
      candidates.push_back({&op, formula, *device, first_reduction(lowerings[i])});
    } else {
      tape.buffers.resize(buffers);
    }
  }

  const std::vector<std::optional<int>> variants = exact_variants(candidates, [&] { expect(lowerings); });
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Candidate& candidate = candidates[i];
    const std::optional<int> variant = variants[i];
    if (variant == 0) continue;
    if (!variant) note_failed_trial(failed, *candidate.op, candidate.device);
    auto lowered =
        variant ? lower_op(*candidate.op, *candidate.formula, candidate.device, *variant, tape.buffers) : std::nullopt;
    lowerings[candidate.op - tape.ops.data()] = lowered ? std::move(lowered->kernels) : std::vector<Kernel>();
  }
  return lowerings;
}

}  // namespace respool
