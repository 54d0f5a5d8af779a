#include <algorithm>
#include <map>
#include <span>
#include <tuple>

#include "engine/aten/tensors.h"
#include "engine/launch/launch.h"
#include "engine/lower/lowering.h"
#include "engine/lower/samples.h"
#include "engine/lower/trial.h"
#include "plan/fusion.h"

namespace respool {
namespace {

class ElementTrial final : public Trial {
 public:
  bool add(size_t owner, const Candidate& candidate, int variant) override {
    const std::vector<View>& args = candidate.op->args;
    const bool can_hide =
        args.size() > 1 && std::any_of(args.begin(), args.end(), [](const View& v) { return is_half(v.dtype); });
    for (int widen = 0; widen <= static_cast<int>(can_hide); ++widen) {
      Op op = element_form(candidate, widen != 0);
      std::optional<Lowered> lowered = lower_op(op, *candidate.formula, candidate.device, variant, tape_.buffers);
      if (!lowered || variant >= lowered->variants) return false;
      // The kernel stores to a buffer of its own even if the op works in place.
      const auto first = static_cast<BufferId>(tape_.buffers.size());
      View result = op.written.empty() ? op.results[0] : op.args[op.written[0]];
      result.buffer = lowered->kernels[0].stores[0].access.buffer = static_cast<BufferId>(op.args.size());
      lowered->kernels[0].for_each_access([&](Access& access) { access.buffer += first; });
      for (View& view : op.args) declare(view, candidate.device);
      declare(result, candidate.device);
      tests_.push_back({owner, std::move(op), std::move(result), std::move(lowered->kernels[0])});
    }
    return true;
  }

  // Most of a small kernel's time in the compiler is the same for any, so on a GPU several tests share one.
  void compile() override {
    std::vector<Kernel> shared;
    for (Test& test : tests_) {
      const Kernel& own = test.kernel;
      const bool joins = !shared.empty() && device_of_kernel(own).is_cuda() &&
                         device_of_kernel(own) == device_of_kernel(shared.back()) && own.sizes == shared.back().sizes &&
                         own.nodes.size() + shared.back().nodes.size() <= kMaxNodes / 2;
      Kernel& kernel = joins ? shared.back() : shared.emplace_back(Kernel{own.sizes});
      const std::vector<int> moved =
          append_nodes(kernel, own.nodes, [&](const Node& load) { return kernel.add(load); });
      kernel.stores.push_back({own.stores[0].access, moved[own.stores[0].node]});
      test.launch = shared.size() - 1;
    }
    std::vector<const Kernel*> kernels(shared.size());
    std::ranges::transform(shared, kernels.begin(), [](const Kernel& kernel) { return &kernel; });
    ready_ = ReadyKernel::prepare(kernels, tape_.buffers, Extents::Variable);
  }

  std::vector<size_t> run() override {
    std::vector<size_t> failed;
    for (size_t launch = 0; launch < ready_.size(); ++launch) {
      const std::span<const Test> tests(std::ranges::lower_bound(tests_, launch, {}, &Test::launch),
                                        std::ranges::upper_bound(tests_, launch, {}, &Test::launch));
      Frame frame(tape_, {}, {});
      for (const Test& test : tests) bind_samples(test, frame);
      ready_[launch].run(frame);
      for (const Test& test : tests) {
        if (!agrees(test, frame)) failed.push_back(test.owner);
      }
    }
    return failed;
  }

 private:
  struct Test {
    size_t owner;
    Op op;
    View result;
    Kernel kernel;
    size_t launch = 0;
  };

  Device device_of_kernel(const Kernel& kernel) const { return tape_.buffers[kernel.stores[0].access.buffer].device; }

  void declare(View& view, Device device) {
    view.buffer = static_cast<BufferId>(tape_.buffers.size());
    tape_.buffers.push_back({Buffer::Kind::Temporary, device, view.end_byte()});
  }

  void bind_samples(const Test& test, Frame& frame) {
    for (int arg = 0; arg < std::ssize(test.op.args); ++arg) {
      const View& view = test.op.args[arg];
      const Device device = tape_.buffers[view.buffer].device;
      // A tensor without dimensions gets one ordinary value, from beyond the special ones.
      const int64_t skipped = view.sizes.empty() ? 256 : 0;
      const int series = view.sizes.empty() ? arg + 1 : arg;
      c10::Storage& samples = samples_[{view.dtype, view.numel() + skipped, series, device.index}];
      if (!samples) samples = make_samples(view, view.numel() + skipped, series, device);
      frame.bind(view.buffer, samples, skipped * view.item_size);
    }
  }

  static bool agrees(const Test& test, Frame& frame) {
    const at::Tensor ours = frame.tensor(test.result);
    const at::Tensor theirs =
        aten_call(test.op).invoke([&](int arg) { return frame.tensor(test.op.args[arg]).clone(); })[0].toTensor();
    return same_but_for_nans(ours, theirs);
  }

  Tape tape_;
  std::vector<Test> tests_;
  std::vector<ReadyKernel> ready_;  // by launch
  std::map<std::tuple<DType, int64_t, int, int>, c10::Storage> samples_;
};

}  // namespace

Op element_form(const Candidate& candidate, bool widen) {
  Op op = *candidate.op;
  const bool per_channel = candidate.formula->kind == Formula::Kind::PerChannel;
  const bool all_scalars = std::all_of(op.args.begin(), op.args.end(), [](const View& v) { return v.sizes.empty(); });
  op.results.resize(1);
  BufferId next = 0;
  const auto reshape = [&](View& view) {
    const bool channels_last = per_channel && view.sizes.size() == 4 && view.strides[1] == 1;
    if (per_channel) {
      view.sizes = view.sizes.size() == 4 ? Dims{2, 512, 8, 8} : Dims{512};
    } else if (!view.sizes.empty() || all_scalars) {  // a tensor without dimensions promotes in its own way
      view.sizes = {candidate.device.is_cuda() ? 1 << 16 : 4099};
    }
    view.strides = channels_last ? Dims{512L * 64, 1, 512L * 8, 512} : contiguous_strides(view.sizes);
    view.offset = 0;
    view.buffer = next++;
    if (widen && is_half(view.dtype)) set_type(view, at::kFloat);
  };
  std::for_each(op.args.begin(), op.args.end(), reshape);
  if (op.written.empty()) reshape(op.results[0]);
  return op;
}

std::unique_ptr<Trial> make_element_trial() { return std::make_unique<ElementTrial>(); }

}  // namespace respool
