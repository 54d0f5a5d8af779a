#include "engine/replay/matmul_tuner.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "base/background.h"
#include "engine/aten/modes.h"
#include "engine/aten/tensors.h"
#include "engine/lower/matmul_trial.h"
#include "engine/lower/matmuls.h"
#include "engine/lower/verdicts.h"
#include "engine/replay/device_timing.h"
#include "kernels/cuda/tiling.h"

namespace respool {

// A verdict of 0 leaves the matmul to ATen. Any other is the slabs of a part, or one more than a candidate's index.
struct TrialTuner::Question {
  MatmulOffer offer;
  Device device;
  std::string text;
  std::vector<Kernel> candidates;

  int verdict() const { return std::max(0, find_verdict(device, text).value_or(0)); }
};

namespace {

Device device_of_matmul(const Tape& tape, const Kernel& kernel) {
  return tape.buffers[kernel.matmul.input.buffer].device;
}

size_t cublas_version() {
  static const size_t version = [] {
    size_t (*get_version)() = nullptr;
    cuda::Library("libtorch_cuda.so", "libtorch_cuda.so").bind(get_version, "cublasLtGetVersion");
    return get_version();
  }();
  return version;
}

// With all that cuBLAS's choice of a kernel may depend on: another kernel may differ in only one value of a thousand.
std::string about_matmul(const Tape& tape, const std::vector<Step>& replaced, Device device) {
  std::vector<int64_t> settings{static_cast<int64_t>(cublas_version()), cuda::limits(device.index).processors};
  append_kernel_settings(settings);
  append_device_settings(device, settings);
  std::string text;
  for (const Step& step : replaced) {
    text += step.kernel ? " kernel" : ' ' + question_about(tape.ops[step.op]);
    for (const View& view : step.kernel ? std::vector<View>() : tape.ops[step.op].args)
      settings.push_back(view.begin_byte() % 16);
  }
  return c10::str(c10::IntArrayRef(settings), text);
}

std::vector<ReadyKernel> prepare_matmuls(const Tape& tape, std::span<const std::vector<Kernel>* const> lists) {
  std::vector<const Kernel*> kernels;
  for (const std::vector<Kernel>* list : lists) {
    for (const Kernel& kernel : *list) kernels.push_back(&kernel);
  }
  return ReadyKernel::prepare(kernels, tape.buffers, Extents::Fixed);
}

// A lack of memory fails a trial for this process only.
int attempt(Device device, c10::function_ref<int()> trial) {
  throw_if_stopping();
  const c10::DeviceGuard guard(torch_device(device));
  cuda::use_device(device.index);
  int verdict = -1;
  try {
    verdict = trial();
  } catch (const c10::Error&) {
  } catch (const cuda::Error&) {  // a launch that this device does not take
  }
  synchronize(device);  // which gives the trial's memory back
  return verdict;
}

}  // namespace

TrialTuner::Form TrialTuner::form_from_environment() {
  constexpr std::array<std::string_view, 4> kNames{"", "aten", "wgmma", "mma"};
  const char* value = std::getenv("RESPOOL_MATMULS");
  const auto* found = std::ranges::find(kNames, value ? value : "");
  TORCH_CHECK(found != kNames.end(), "RESPOOL_MATMULS must be aten, wgmma or mma, and is ", value);
  return static_cast<Form>(found - kNames.begin());
}

std::vector<Kernel> TrialTuner::candidates_for(const Tape& tape, const Kernel& kernel) const {
  constexpr size_t kCandidates = 5;
  const cuda::Limits gpu = cuda::limits(device_of_matmul(tape, kernel).index);
  const size_t count = form_ == Form::Fastest ? kCandidates : 1;
  const size_t of_mma = form_ == Form::Wgmma ? 0 : form_ == Form::Fastest && kernel.matmul.unpacks ? 2 : 1;  // at least
  std::vector<Tiling> tilings = tilings_for(kernel, gpu, true, count - of_mma);
  if (of_mma > 0)
    std::ranges::copy(tilings_for(kernel, gpu, false, count - tilings.size()), std::back_inserter(tilings));
  std::vector<Kernel> candidates(tilings.size(), kernel);
  for (size_t i = 0; i < tilings.size(); ++i) candidates[i].matmul.tiling = tilings[i];
  return candidates;
}

bool TrialTuner::has_room(Device device, int64_t bytes) const {
  return budget_ ? budget_->budget().make_room(bytes, 0) : cuda::free_bytes(device.index) > 4 * bytes;
}

std::vector<TrialTuner::Question*> TrialTuner::find_untried(const Tape& tape, std::span<Question> questions) {
  std::set<std::pair<int, std::string>> seen;
  std::vector<Question*> untried;
  for (Question& question : questions) {
    if (!seen.emplace(question.device.index, question.text).second || find_verdict(question.device, question.text))
      continue;
    if (!may_try_) has_left_untried_ = true;
    if (may_try_ && has_room(question.device, MatmulTrial::bytes_for(tape, question.offer)))
      untried.push_back(&question);
  }
  return untried;
}

std::vector<std::optional<Kernel>> TrialTuner::lower(const Tape& tape, const std::vector<Step>& steps) {
  std::vector<std::optional<Kernel>> matmuls(steps.size());
  std::vector<Question> questions;
  std::vector<size_t> places;
  for (size_t s = 0; s < steps.size() && form_ != Form::Aten; ++s) {
    std::optional<Kernel> kernel = steps[s].kernel ? std::nullopt : as_matmul(tape, tape.ops[steps[s].op]);
    if (!kernel) continue;
    kernel->ops = {steps[s].op};
    const Device device = device_of_matmul(tape, *kernel);
    questions.push_back({{std::move(*kernel), {steps[s]}},
                         device,
                         c10::str("order ", static_cast<int>(form_), about_matmul(tape, {steps[s]}, device))});
    places.push_back(s);
  }
  try_orders(tape, find_untried(tape, questions));
  for (size_t i = 0; i < questions.size(); ++i) {
    Kernel& kernel = questions[i].offer.kernel;
    if (const int part = questions[i].verdict()) {
      kernel.matmul.part = part;
      matmuls[places[i]] = std::move(kernel);
    }
  }
  return matmuls;
}

// An epilogue can hide a sum's last bits, so each matmul is first tried without one.
void TrialTuner::try_orders(const Tape& tape, const std::vector<Question*>& questions) const {
  std::vector<const std::vector<Kernel>*> lists;
  for (Question* question : questions) {
    Kernel& kernel = question->offer.kernel;
    const int part =
        attempt(question->device, [&] { return MatmulTrial(tape, question->offer, extents_).find_part(); });
    kernel.matmul.part = part;
    if (part > 0) question->candidates = candidates_for(tape, kernel);
    question->candidates.resize(std::min<size_t>(question->candidates.size(), 1));
    if (question->candidates.empty()) keep_verdict(question->device, question->text, std::min(part, 0));
    lists.push_back(&question->candidates);
  }
  const std::vector<ReadyKernel> kernels = prepare_matmuls(tape, lists);
  auto next = kernels.begin();
  for (const Question* question : questions) {
    if (question->candidates.empty()) continue;
    const ReadyKernel& kernel = *next++;
    keep_verdict(
        question->device, question->text, attempt(question->device, [&] {
          using enum MatmulSamples;
          MatmulTrial trial(tape, question->offer, extents_);
          const auto passes = [&](MatmulSamples kind) { return trial.expect(kind), trial.is_met_by(kernel); };
          const bool is_exact = std::ranges::all_of(std::array{Cancelling, Ordinary, Tiny, Huge, Special}, passes);
          return is_exact ? static_cast<int>(question->offer.kernel.matmul.part) : 0;
        }));
  }
}

void TrialTuner::choose(const Tape& tape, std::span<MatmulOffer> offers) {
  std::vector<Question> questions;
  for (const MatmulOffer& offer : offers) {
    std::vector<Kernel> candidates = candidates_for(tape, offer.kernel);
    const size_t code =
        candidates.empty() ? 0 : std::hash<std::string>()(generate_cuda(candidates[0], tape.buffers).source);
    const Device device = device_of_matmul(tape, offer.kernel);
    questions.push_back(
        {offer, device,
         c10::str("tiling ", static_cast<int>(form_), ' ', code, about_matmul(tape, offer.replaced, device)),
         std::move(candidates)});
  }
  const std::vector<Question*> untried = find_untried(tape, questions);
  std::vector<const std::vector<Kernel>*> lists(untried.size());
  std::ranges::transform(untried, lists.begin(), [](const Question* question) { return &question->candidates; });
  const std::vector<ReadyKernel> compiled_together = prepare_matmuls(tape, lists);
  for (const Question* question : untried)
    keep_verdict(question->device, question->text, attempt(question->device, [&] { return race(tape, *question); }));
  for (size_t i = 0; i < offers.size(); ++i) {
    const size_t verdict = questions[i].verdict();
    if (verdict > 0 && verdict <= questions[i].candidates.size())
      offers[i].kernel = std::move(questions[i].candidates[verdict - 1]);
  }
}

int TrialTuner::race(const Tape& tape, const Question& question) const {
  constexpr int64_t kBeyondCache = 96 << 20;
  constexpr int64_t kMaxCopies = 6;
  const std::vector<ReadyKernel> kernels = prepare_matmuls(tape, std::array{&question.candidates});
  MatmulTrial trial(tape, question.offer, extents_);
  std::vector<int> exact(kernels.size());
  std::iota(exact.begin(), exact.end(), 0);
  for (const MatmulSamples kind : {MatmulSamples::Cancelling, MatmulSamples::Ordinary}) {
    trial.expect(kind);
    std::erase_if(exact, [&](int candidate) { return !trial.is_met_by(kernels[candidate]); });
  }
  if (exact.empty() || form_ != Form::Fastest) return exact.empty() ? 0 : exact[0] + 1;

  const bool has_copies = !budget_ && has_room(question.device, kBeyondCache);
  trial.copy_weights(has_copies ? std::min(divide_up(kBeyondCache, trial.weight_bytes()), kMaxCopies) : 1);
  std::vector<std::function<void()>> ways{[&] { trial.launch(nullptr); }};
  for (const int candidate : exact) ways.emplace_back([&, candidate] { trial.launch(&kernels[candidate]); });
  const std::vector<double> times = time_on_device(question.device, ways);
  const auto fastest = std::ranges::min_element(times) - times.begin();
  return fastest == 0 ? 0 : exact[fastest - 1] + 1;
}

}  // namespace respool
