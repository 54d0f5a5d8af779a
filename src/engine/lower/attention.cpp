#include "engine/lower/attention.h"

#include <algorithm>
#include <cmath>

#include "base/names.h"
#include "engine/aten/aten_call.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/tensors.h"
#include "engine/launch/launch.h"
#include "engine/lower/samples.h"
#include "engine/lower/tolerance.h"

namespace respool {
namespace {

constexpr std::array<std::string_view, 3> kBackEnds{"_scaled_dot_product_cudnn_attention",
                                                    "_scaled_dot_product_flash_attention",
                                                    "_scaled_dot_product_efficient_attention"};
constexpr int64_t kQueriesInFloat64 = 512;

// The back ends give their common parameters the same names.
Algorithm through_back_end(std::string_view name, const c10::OperatorHandle& recorded) {
  const c10::OperatorHandle handle =
      c10::Dispatcher::singleton().findSchemaOrThrow(c10::str("aten::", name).c_str(), "");
  return {std::string(name.substr(1)), [=](const torch::jit::Stack& arguments) {
            torch::jit::Stack stack;
            for (const c10::Argument& parameter : handle.schema().arguments()) {
              const std::optional<int> place = recorded.schema().argumentIndexWithName(parameter.name());
              const c10::IValue unset = parameter.type()->kind() == c10::TypeKind::BoolType ? false : c10::IValue();
              stack.push_back(place ? arguments[*place] : parameter.default_value().value_or(unset));
            }
            handle.callBoxed(stack);
            return stack[0].toTensor();
          }};
}

}  // namespace

std::optional<AttentionOperands> as_attention(const Tape& tape, const Op& op) {
  if (std::ranges::count(kBackEnds, op.name) == 0 || op.traits.random || op.results[0].buffer < 0) return {};
  const View& result = op.results[0];
  const Device device = tape.buffers[result.buffer].device;
  const auto fits = [&](const View& view) {
    const Buffer& buffer = tape.buffers[view.buffer];
    return view.dtype == result.dtype && view.sizes.size() == 4 && view.numel() > 0 && buffer.device == device &&
           buffer.alignment >= 16;
  };
  if (!device.is_cuda() || !is_half(result.dtype) || !std::ranges::all_of(op.args, fits)) return {};
  const AtenCall& call = aten_call(op);
  const auto tensor = [&](size_t hole) { return op.args[call.holes[hole].args[0]]; };
  AttentionOperands operands{tensor(0), tensor(1), tensor(2), std::nullopt, result};
  const c10::IValue* scale = argument(call.handle, call.arguments, "scale");
  operands.scale = scale && scale->isDouble() ? scale->toDouble() : 1 / std::sqrt(operands.query.sizes[3]);
  operands.is_causal = argument(call.handle, call.arguments, "is_causal")->toBool();
  if (call.holes.size() > 3) {
    View& mask = operands.mask.emplace(tensor(3));
    for (size_t d = 0; d < 4; ++d) mask.strides[d] = mask.sizes[d] == 1 ? 0 : mask.strides[d];
    mask.sizes = {result.sizes[0], result.sizes[1], result.sizes[2], operands.key.sizes[2]};
  }
  return operands;
}

std::vector<Alternative> attention_alternatives(const Tape& tape, const Op& op, const AttentionOperands& operands) {
  std::vector<Alternative> alternatives;
  if (cuda::limits(tape.buffers[op.results[0].buffer].device.index).architecture >= 80) {
    for (Kernel& kernel : attention_kernels(operands)) alternatives.push_back({op, std::move(kernel)});
  }
  for (const std::string_view name : kBackEnds) {
    if (name == op.name || (operands.mask && name.find("flash") != std::string_view::npos)) continue;
    alternatives.push_back({with_algorithm(op, through_back_end(name, aten_call(op).handle)), std::nullopt});
  }
  return alternatives;
}

// Of a mask, the trial hides every third key, all keys from the last query, and all as far as a number can from the one
// before: the back ends differ in what they make of such queries.
AttentionTrial::AttentionTrial(const Tape& tape, const Op& op, AttentionOperands operands, Precision precision)
    : operands_(std::move(operands)), frame_(tape, {}, {}) {
  frame_.poison();
  for (View whole : op.args) {
    const Buffer& buffer = tape.buffers[whole.buffer];
    whole.offset = 0;
    whole.sizes = {divide_up(buffer.bytes, whole.item_size)};
    whole.strides = {1};
    frame_.bind(whole.buffer, make_row_samples(whole, 1, RowSamples::Ordinary, whole.buffer, buffer.device));
  }
  if (operands_.mask) {
    View distinct = *operands_.mask;
    for (size_t d = 0; d < 4; ++d) distinct.sizes[d] = distinct.strides[d] == 0 ? 1 : distinct.sizes[d];
    const at::Tensor mask = frame_.tensor(distinct);
    mask.slice(3, 1, {}, 3).fill_(-INFINITY);
    if (mask.size(2) > 2) {
      mask.select(2, -1).fill_(-INFINITY);
      mask.select(2, -2).fill_(-INFINITY).nan_to_num_();
    }
  }
  expected_ = result_of(launcher_of(op));
  if (precision == Precision::Strict) in_float64_ = first_head_in_float64();
}

int64_t AttentionTrial::bytes_for(const Tape& tape, const Op& op) {
  int64_t bytes = 12 * tape.buffers[op.results[0].buffer].bytes + 24 * kQueriesInFloat64 * op.args.back().sizes[2];
  for (const BufferId buffer : op.reads()) bytes += tape.buffers[buffer].bytes;
  return bytes;
}

at::Tensor AttentionTrial::result_of(const Launcher& launcher) {
  frame_.release(operands_.result.buffer);
  launcher(frame_);
  return frame_.tensor(operands_.result);
}

// Without the last two queries of a mask's.
at::Tensor AttentionTrial::first_head_in_float64() {
  const int64_t all = operands_.query.sizes[2];
  const int64_t queries = std::min(kQueriesInFloat64, operands_.mask && all > 2 ? all - 2 : all);
  const auto head = [&](const View& view) { return frame_.tensor(view)[0][0]; };
  at::Tensor scores =
      head(operands_.query).narrow(0, 0, queries).to(at::kDouble).mm(head(operands_.key).to(at::kDouble).t());
  scores.mul_(operands_.scale);
  if (operands_.mask) scores.add_(head(*operands_.mask).narrow(0, 0, queries));
  if (operands_.is_causal) scores.add_(scores.new_full(scores.sizes(), -INFINITY).triu_(1));
  return scores.softmax(1).mm(head(operands_.value).to(at::kDouble));
}

bool AttentionTrial::is_met_by(const Launcher& candidate) {
  const at::Tensor ours = result_of(candidate);
  if (!is_near(ours, expected_, operands_.result.dtype)) return false;
  if (operands_.mask && ours.size(2) > 2) {
    for (const int64_t query : {-1, -2}) {
      if (!is_near(ours.select(2, query), expected_.select(2, query), operands_.result.dtype)) return false;
    }
  }
  const auto first_head = [&](const at::Tensor& all) { return all[0][0].narrow(0, 0, in_float64_.size(0)); };
  return !in_float64_.defined() || is_as_accurate(first_head(ours), first_head(expected_), in_float64_);
}

}  // namespace respool
