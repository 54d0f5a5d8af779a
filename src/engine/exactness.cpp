#include "engine/exactness.h"

#include <ATen/ops/isnan.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "engine/launch.h"
#include "engine/lowering.h"
#include "engine/samples.h"
#include "engine/tensors.h"

namespace respool {
namespace {

constexpr size_t kMostRemembered = 4096;

// An op with its tensors replaced by ones of the test's size, in buffers 0, 1 and so on.
Op test_form(const Candidate& candidate, bool widen) {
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

struct Form {
  Op op;  // its test form
  Device device;
  std::optional<int> exact;

  bool matches(const Form& other) const {
    return device == other.device && op.name == other.op.name && op.args == other.op.args &&
           op.results == other.op.results && op.call->same_as(*other.op.call);
  }
};

// Runs formulas beside ATen. All kernels of a round are compiled together.
class Round {
 public:
  // Returns false if the formula has no such variant.
  bool add(size_t owner, const Candidate& candidate, int variant) {
    const std::vector<View>& args = candidate.op->args;
    const bool can_hide =
        args.size() > 1 && std::any_of(args.begin(), args.end(), [](const View& v) { return is_half(v.dtype); });
    for (int widen = 0; widen <= static_cast<int>(can_hide); ++widen) {
      Op op = test_form(candidate, widen != 0);
      std::optional<Lowered> lowered = lower_op(op, *candidate.formula, candidate.device, variant);
      if (!lowered || variant >= lowered->variants) return false;
      // The kernel stores to a buffer of its own even if the op works in place.
      const auto first = static_cast<BufferId>(tape_.buffers.size());
      View result = op.written.empty() ? op.results[0] : op.args[op.written[0]];
      result.buffer = lowered->kernel.stores[0].access.buffer = static_cast<BufferId>(op.args.size());
      lowered->kernel.for_each_access([&](Access& access) { access.buffer += first; });
      for (View& view : op.args) declare(view, candidate.device);
      declare(result, candidate.device);
      tests_.push_back({owner, std::move(op), std::move(result), std::move(lowered->kernel)});
    }
    return true;
  }

  // The owners of the tests that failed.
  std::vector<size_t> run() {
    std::vector<const Kernel*> kernels;
    kernels.reserve(tests_.size());
    for (const Test& test : tests_) kernels.push_back(&test.kernel);
    const std::vector<ReadyKernel> ready = ReadyKernel::prepare(kernels, tape_.buffers);
    std::vector<size_t> failed;
    for (size_t i = 0; i < tests_.size(); ++i) {
      if (!passes(tests_[i], ready[i])) failed.push_back(tests_[i].owner);
    }
    return failed;
  }

 private:
  struct Test {
    size_t owner;
    Op op;
    View result;
    Kernel kernel;
  };

  void declare(View& view, Device device) {
    view.buffer = static_cast<BufferId>(tape_.buffers.size());
    tape_.buffers.push_back({Buffer::Kind::Temporary, device, view.end_byte()});
  }

  bool passes(const Test& test, const ReadyKernel& kernel) {
    Frame frame(tape_, {}, {});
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
    kernel.run(frame);
    const at::Tensor ours = frame.tensor(test.result);
    const at::Tensor theirs =
        aten_call(test.op).invoke([&](int arg) { return frame.tensor(test.op.args[arg]).clone(); })[0].toTensor();
    // Which NaN comes out depends on the order that a compiler gives the operands, in ATen as well.
    const auto without_nans = [](const at::Tensor& tensor) { return tensor.masked_fill(at::isnan(tensor), 0); };
    return same_bits(at::isnan(ours), at::isnan(theirs)) && same_bits(without_nans(ours), without_nans(theirs));
  }

  Tape tape_;
  std::vector<Test> tests_;
  std::map<std::tuple<DType, int64_t, int, int>, c10::Storage> samples_;
};

}  // namespace

std::vector<std::optional<int>> exact_variants(const std::vector<Candidate>& candidates) {
  static std::mutex mutex;
  static auto* const remembered = new std::vector<Form>;  // outlives torch's own statics
  const std::lock_guard lock(mutex);
  if (remembered->size() > kMostRemembered) remembered->clear();

  std::vector<Form> forms = *remembered;
  std::vector<std::optional<size_t>> form_of(candidates.size());
  std::map<size_t, const Candidate*> open;  // by form
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (candidates[i].formula->kind == Formula::Kind::Moves) continue;
    Form form{test_form(candidates[i], false), candidates[i].device, std::nullopt};
    const auto found = std::find_if(forms.begin(), forms.end(), [&](const Form& other) { return form.matches(other); });
    form_of[i] = found - forms.begin();
    if (found != forms.end()) continue;
    open.emplace(forms.size(), &candidates[i]);
    forms.push_back(std::move(form));
  }

  for (int variant = 0; !open.empty(); ++variant) {
    Round round;
    std::erase_if(open, [&](const auto& entry) { return !round.add(entry.first, *entry.second, variant); });
    const std::vector<size_t> failed = round.run();
    std::erase_if(open, [&](const auto& entry) {
      if (std::find(failed.begin(), failed.end(), entry.first) != failed.end()) return false;
      forms[entry.first].exact = variant;
      return true;
    });
  }

  std::vector<std::optional<int>> variants;
  variants.reserve(candidates.size());
  for (const std::optional<size_t>& form : form_of) variants.push_back(form ? forms[*form].exact : 0);
  *remembered = std::move(forms);
  return variants;
}

}  // namespace respool
