#include "engine/lower/convolutions.h"

#include <ATen/Context.h>

#include <algorithm>

#include "base/background.h"
#include "engine/aten/aten_call.h"
#include "engine/aten/modes.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/tensors.h"
#include "engine/launch/launch.h"
#include "engine/lower/samples.h"
#include "engine/lower/trial.h"
#include "engine/lower/verdicts.h"

namespace respool {
namespace {

// Positions in the schema of aten::convolution. The first three are also its op's args.
enum ConvolutionArgument : uint8_t { kInput, kWeight, kBias, kStride, kPadding, kTransposed = 6, kGroups = 8 };

constexpr std::string_view kConvolutionAlgorithm = "convolution";
constexpr int64_t kSmallImage = 1 << 19;  // elements, which any order of accesses moves in about a launch's time

int64_t positions_of(const View& view) { return view.numel() / view.sizes[0] / view.sizes[1]; }

// A contiguous convolution of one group, in 16 bits on CUDA.
bool is_plain_convolution(const Tape& tape, const Op& op) {
  if (op.name != "convolution" || !tape.buffers[op.args[kInput].buffer].device.is_cuda()) return false;
  const AtenCall& call = aten_call(op);
  const View& result = op.results[0];
  if (op.args.size() != call.holes.size() || call.arguments[kTransposed].toBool() ||
      call.arguments[kGroups].toInt() != 1 || result.buffer < 0 || result.sizes.size() < 4 || !is_half(result.dtype)) {
    return false;
  }
  const auto is_plain = [&](const View& view) {
    return view.dtype == result.dtype && view.numel() > 0 && view.strides == contiguous_strides(view.sizes) &&
           tape.buffers[view.buffer].alignment >= 16 && view.begin_byte() % 16 == 0;
  };
  return std::ranges::all_of(op.args, is_plain) && is_plain(result);
}

bool transposes_well(const View& view) {
  const int64_t positions = positions_of(view);
  return view.sizes[1] % 8 == 0 && positions > 1 && (positions % 16 == 0 || view.numel() <= kSmallImage);
}

bool hides_copies(const Tape& tape, const Op& op) {
  if (!is_plain_convolution(tape, op)) return false;
  // With one tap and no stride it is a matmul, in any layout.
  const bool is_matmul =
      positions_of(op.args[kWeight]) == 1 && product(aten_call(op).arguments[kStride].toIntVector()) == 1;
  return !is_matmul && transposes_well(op.args[kInput]) && transposes_well(op.results[0]);
}

bool is_small_pointwise_convolution(const Tape& tape, const Op& op) {
  if (!is_plain_convolution(tape, op) || positions_of(op.args[kWeight]) != 1) return false;
  const torch::jit::Stack& arguments = aten_call(op).arguments;
  const auto is_zero = [](int64_t padding) { return padding == 0; };
  const auto is_small = [](const View& view) { return transposes_well(view) && view.numel() <= 2 * kSmallImage; };
  return std::ranges::all_of(arguments[kPadding].toIntVector(), is_zero) && is_small(op.args[kInput]) &&
         is_small(op.results[0]);
}

// In its benchmark mode cuDNN picks a kernel by chance of timing, and anew on each thread.
bool has_steady_cudnn() { return at::globalContext().userEnabledCuDNN() && !at::globalContext().benchmarkCuDNN(); }

// Appends ops to a tape in the place of one convolution.
class ConvolutionSpeller {
 public:
  ConvolutionSpeller(Tape& tape, const Op& convolution) : tape_(tape), convolution_(convolution) {}

  void spell() {
    const std::vector<View>& args = convolution_.args;
    const View& result = convolution_.results[0];
    const View input = copy_channels_last(args[kInput]);
    const View weight = positions_of(args[kWeight]) == 1 ? args[kWeight] : copy_channels_last(args[kWeight]);
    const View sum = channels_last_like(result);
    append("convolution", "", {input, weight}, aten_call(convolution_).arguments, sum);
    finish(sum);
  }

  // Returns the index of the matmul. Its algorithm is the recorded convolution, between copies, so that a trial holds
  // respool's kernel to cuDNN's bits.
  int spell_as_matmul() {
    const View& image = convolution_.args[kInput];
    const View& weight = convolution_.args[kWeight];
    const std::vector<int64_t> stride = aten_call(convolution_).arguments[kStride].toIntVector();
    View sampled = image;
    for (size_t d = 2; d < image.sizes.size(); ++d) {
      sampled.sizes[d] = convolution_.results[0].sizes[d];
      sampled.strides[d] *= stride[std::min(d - 2, stride.size() - 1)];
    }
    const View input = copy_channels_last(sampled);
    const View sum = channels_last_like(convolution_.results[0]);
    View transposed = weight;
    transposed.sizes = {weight.sizes[1], weight.sizes[0]};
    transposed.strides = {1, weight.sizes[1]};
    append("mm", "", {rows_of(input), transposed}, {{}, {}}, rows_of(sum));
    const auto convolve = [=, call = convolution_.call](const torch::jit::Stack& operands) {
      const auto& recorded = static_cast<const AtenCall&>(*call);
      const at::Tensor& rows = operands[0].toTensor();
      torch::jit::Stack stack = recorded.arguments;
      stack[kInput] = rows.new_zeros(image.sizes);
      stack[kInput]
          .toTensor()
          .as_strided(sampled.sizes, sampled.strides)
          .copy_(rows.as_strided(input.sizes, input.strides));
      stack[kWeight] = operands[1].toTensor().as_strided(weight.sizes, weight.strides);
      stack[kBias] = c10::IValue();
      recorded.handle.callBoxed(stack);
      return stack[0].toTensor().flatten(2).transpose(1, 2).contiguous().flatten(0, 1);
    };
    Op& matmul = tape_.ops.back();
    matmul = with_algorithm(
        matmul, {c10::str(kConvolutionAlgorithm, c10::IntArrayRef(image.sizes), c10::IntArrayRef(stride)), convolve});
    const int index = static_cast<int>(tape_.ops.size()) - 1;
    finish(sum);
    return index;
  }

 private:
  void finish(View sum) {
    const View& result = convolution_.results[0];
    if (convolution_.args.size() > kBias) {
      View bias = convolution_.args[kBias];
      bias.sizes.resize(result.sizes.size() - 1, 1);
      bias.strides = contiguous_strides(bias.sizes);
      const View unbiased = std::exchange(sum, channels_last_like(result));
      append("add", "Tensor", {unbiased, bias}, {{}, {}, 1}, sum);
    }
    append("clone", "", {sum}, {{}, at::MemoryFormat::Contiguous}, result);
  }

  // Of a channels-last view, a row for each position.
  static View rows_of(View view) {
    view.sizes = {view.numel() / view.sizes[1], view.sizes[1]};
    view.strides = {view.sizes[1], 1};
    return view;
  }

  View channels_last_like(View view) {
    std::rotate(view.sizes.begin() + 1, view.sizes.begin() + 2, view.sizes.end());
    view.strides = contiguous_strides(view.sizes);
    for (Dims* dims : {&view.sizes, &view.strides}) std::rotate(dims->begin() + 1, dims->end() - 1, dims->end());
    const Device device = tape_.buffers[view.buffer].device;
    view.buffer = static_cast<BufferId>(tape_.buffers.size());
    view.offset = 0;
    tape_.buffers.push_back({Buffer::Kind::Temporary, device, view.end_byte()});
    return view;
  }

  View copy_channels_last(const View& view) {
    View copy = channels_last_like(view);
    const auto format = view.sizes.size() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
    append("clone", "", {view}, {{}, format}, copy);
    return copy;
  }

  // The tensors are the first arguments.
  void append(const std::string& name, const std::string& overload, std::vector<View> tensors,
              torch::jit::Stack arguments, const View& result) {
    auto call = std::make_shared<AtenCall>(
        c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), overload.c_str()));
    call->mode = aten_call(convolution_).mode;
    call->arguments = std::move(arguments);
    call->requires_grad.resize(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      call->holes.push_back({i, AtenCall::Hole::Shape::Tensor, {static_cast<int>(i)}});
    }
    Op op{
        overload.empty() ? name : name + "." + overload, call, std::move(tensors), {}, {result}, {}, convolution_.site};
    op.traits = traits_of(op);
    tape_.ops.push_back(std::move(op));
  }

  Tape& tape_;
  const Op& convolution_;
};

// Makes the second half of the channels undo the first. Each sum is then nothing but its rounding errors, so another
// order of summation shows in most results.
void make_cancelling(Frame& frame, const Op& convolution) {
  for (const int arg : {kInput, kWeight}) {
    const at::Tensor tensor = frame.tensor(convolution.args[arg]);
    const int64_t half = tensor.size(1) / 2;
    const at::Tensor mirrored = tensor.narrow(1, 0, half).flip(1);
    tensor.narrow(1, half, half).copy_(arg == kInput ? mirrored : mirrored.neg());
  }
  if (convolution.args.size() > kBias) frame.tensor(convolution.args[kBias]).zero_();
}

// `form` is a convolution in buffers 0, 1 and so on.
bool is_same_channels_last(const Op& form, Device device) {
  Tape tape;
  for (const View& view : form.args) tape.buffers.push_back({Buffer::Kind::Temporary, device, view.end_byte()});
  tape.buffers.push_back({Buffer::Kind::Temporary, device, form.results[0].end_byte()});
  ConvolutionSpeller(tape, form).spell();
  try {
    for (const bool cancelling : {true, false}) {
      Frame frame(tape, {}, {});
      for (const View& view : form.args) {
        frame.bind(view.buffer, make_row_samples(view, 1, RowSamples::Ordinary, view.buffer, device));
      }
      if (cancelling) make_cancelling(frame, form);
      if (!run_op(form, frame)) return false;
      const at::Tensor expected = frame.tensor(form.results[0]);
      for (const Op& op : tape.ops) {
        if (!run_op(op, frame)) return false;
      }
      if (!same_bits(frame.tensor(form.results[0]), expected)) return false;
    }
  } catch (const c10::Error&) {  // out of memory
    return false;
  }
  return true;
}

bool has_passed_trial(const Op& op, Device device) {
  std::vector<int64_t> settings;  // which cuDNN's choice of a kernel may depend on
  append_kernel_settings(settings);
  const std::string question = c10::str(question_about(op), c10::IntArrayRef(settings));
  if (const std::optional<int> known = find_verdict(device, question)) return known == 0;
  background_checkpoint();
  const bool is_same = is_same_channels_last(shape_form({&op, nullptr, device}, false), device);
  keep_verdict(device, question, is_same ? 0 : -1);
  return is_same;
}

}  // namespace

void convolve_as_matmuls(Tape& tape, Tuner& tuner) {
  if (!has_steady_cudnn()) return;
  Tape spelled{tape.buffers, {}};
  std::vector<Step> steps;
  std::vector<size_t> places;
  for (size_t i = 0; i < tape.ops.size(); ++i) {
    if (!is_small_pointwise_convolution(tape, tape.ops[i])) continue;
    steps.push_back({ConvolutionSpeller(spelled, tape.ops[i]).spell_as_matmul()});
    places.push_back(i);
  }
  std::vector<bool> is_taken(tape.ops.size());
  for (size_t i = 0; const std::optional<Kernel>& kernel : tuner.lower(spelled, steps))
    is_taken[places[i++]] = kernel.has_value();
  for (size_t i = 0; Op & op : std::exchange(tape.ops, {})) {
    if (is_taken[i++]) {
      ConvolutionSpeller(tape, op).spell_as_matmul();
    } else {
      tape.ops.push_back(std::move(op));
    }
  }
}

bool has_unfused_convolution_matmul(const Plan& plan) {
  return std::ranges::any_of(plan.steps, [&](const Step& step) {
    return !step.kernel && algorithm_name(plan.tape.ops[step.op]).starts_with(kConvolutionAlgorithm);
  });
}

void convolve_channels_last(Tape& tape, FailedTrials& failed) {
  if (!has_steady_cudnn()) return;
  for (Op& op : std::exchange(tape.ops, {})) {
    if (hides_copies(tape, op)) {
      const Device device = tape.buffers[op.results[0].buffer].device;
      if (has_passed_trial(op, device)) {
        ConvolutionSpeller(tape, op).spell();
        continue;
      }
      note_failed_trial(failed, op, device);
    }
    tape.ops.push_back(std::move(op));
  }
}

}  // namespace respool
