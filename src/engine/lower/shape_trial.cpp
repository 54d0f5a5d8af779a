#include <algorithm>

#include "engine/aten/tensors.h"
#include "engine/launch/launch.h"
#include "engine/lower/lowering.h"
#include "engine/lower/samples.h"
#include "engine/lower/trial.h"
#include "plan/fusion.h"

namespace respool {
namespace {

// A wrong order gives the right sum about as often as not.
constexpr int64_t kMinRows = 32;
// A multiply-add that is fused differently shows in a few rows of a hundred.
constexpr int64_t kMinSteppedRows = 256;
// Among this many 16-bit results, an error in the last bit of their float32 values shows in about a hundred.
constexpr int64_t kEnoughToShow = 1 << 22;

template <typename Visitor>
void for_each_tensor(Op& op, Visitor&& visit) {
  std::for_each(op.args.begin(), op.args.end(), visit);
  for (View& view : op.results) {
    if (view.buffer >= 0) visit(view);
  }
}

class ShapeTrial final : public Trial {
 public:
  bool add(size_t owner, const Candidate& candidate, int variant) override {
    const View& input = candidate.op->args[0];
    const bool can_hide = is_half(candidate.op->results[0].dtype) && input.numel() < kEnoughToShow;
    for (int widen = 0; widen <= static_cast<int>(can_hide); ++widen) {
      Op op = shape_form(candidate, widen != 0);
      for_each_tensor(op, [&](View& view) {
        view.buffer = static_cast<BufferId>(tape_.buffers.size());
        tape_.buffers.push_back({Buffer::Kind::Temporary, candidate.device, view.end_byte(), 16, true});
      });
      std::optional<Lowered> lowered = lower_op(op, *candidate.formula, candidate.device, variant, tape_.buffers);
      if (!lowered || variant >= lowered->variants) return false;
      owners_.push_back(owner);
      tape_.ops.push_back(std::move(op));
      lowerings_.push_back(std::move(lowered->kernels));
    }
    return true;
  }

  void compile() override {
    const std::vector<Step> steps = join_kernels(tape_, lowerings_);
    std::vector<const Kernel*> kernels;
    for (const Step& step : steps) {
      if (!step.kernel) continue;
      kernels.push_back(&*step.kernel);
      op_of_.push_back(step.kernel->ops[0]);
    }
    ready_ = ReadyKernel::prepare(kernels, tape_.buffers, Extents::Variable);
  }

  std::vector<size_t> run() override {
    std::vector<size_t> failed;
    for (int op = 0; op < std::ssize(tape_.ops); ++op) {
      const auto run_kernels = [&](Frame& frame) {
        for (size_t k = 0; k < ready_.size(); ++k) {
          if (op_of_[k] == op) ready_[k].run(frame);
        }
      };
      if (!passes(op, run_kernels)) failed.push_back(owners_[op]);
    }
    return failed;
  }

 private:
  bool passes(int op, c10::function_ref<void(Frame&)> run_kernels) const {
    const Kernel& first = lowerings_[op][0];
    const int64_t row = std::max<int64_t>(1, first.reduction.length);
    const int64_t rows = first.numel() / row;
    try {
      for (int series = 0; series * rows < kMinRows; ++series) {
        for (const RowSamples kind : {RowSamples::Ordinary, RowSamples::Cancelling}) {
          if (!agrees(tape_.ops[op], run_kernels, row, kind, series)) return false;
        }
      }
      const bool has_moments = first.stores.size() > 1;
      for (int series = 0; has_moments && series * rows < kMinSteppedRows; ++series) {
        if (!agrees(tape_.ops[op], run_kernels, row, RowSamples::Stepped, series)) return false;
      }
      return agrees(tape_.ops[op], run_kernels, row, RowSamples::Special, 0);
    } catch (const c10::Error&) {  // out of memory, or ATen has no such form in float32
      return false;
    }
  }

  bool agrees(const Op& op, c10::function_ref<void(Frame&)> run_kernels, int64_t row, RowSamples kind,
              int series) const {
    Frame frame(tape_, {}, {});
    frame.poison();
    for (int arg = 0; arg < std::ssize(op.args); ++arg) {
      const View& view = op.args[arg];
      frame.bind(view.buffer, make_row_samples(view, row, arg == 0 ? kind : RowSamples::Ordinary, series * 4 + arg,
                                               tape_.buffers[view.buffer].device));
    }
    run_kernels(frame);
    const torch::jit::Stack theirs = aten_call(op).invoke([&](int arg) { return frame.tensor(op.args[arg]); });
    for (size_t i = 0; i < op.results.size(); ++i) {
      if (op.results[i].buffer >= 0 && !same_but_for_nans(frame.tensor(op.results[i]), theirs[i].toTensor()))
        return false;
    }
    return true;
  }

  Tape tape_;
  Lowerings lowerings_;
  std::vector<size_t> owners_;  // by op
  std::vector<ReadyKernel> ready_;
  std::vector<int> op_of_;  // by kernel
};

}  // namespace

Op shape_form(const Candidate& candidate, bool widen) {
  Op op = *candidate.op;
  BufferId next = 0;
  for_each_tensor(op, [&](View& view) {
    view.offset = 0;
    view.buffer = next++;
    if (widen && is_half(view.dtype)) set_type(view, at::kFloat);
  });
  return op;
}

int64_t trial_bytes(const Tape& tape) {
  constexpr int64_t kTensorsAtOnce = 6;        // the samples, both results, and what comparing them takes
  constexpr int64_t kForElements = 256 << 10;  // on the CPU; on a GPU they are within the margin of a budget
  int64_t largest = 0;
  for (const Op& op : tape.ops) {
    const std::string_view name = std::string_view(op.name).substr(0, op.name.find('.'));
    if (op.args.empty() || !find_row_formula(name)) continue;
    const View& input = op.args[0];
    largest = std::max(largest, input.end_byte() * (is_half(input.dtype) && input.numel() < kEnoughToShow ? 2 : 1));
  }
  return std::max(kForElements, kTensorsAtOnce * largest);
}

std::unique_ptr<Trial> make_shape_trial() { return std::make_unique<ShapeTrial>(); }

}  // namespace respool
