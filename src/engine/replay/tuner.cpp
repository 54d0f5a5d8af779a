#include "engine/replay/tuner.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <array>
#include <set>

#include "engine/aten/aten_call.h"
#include "engine/aten/tensors.h"
#include "engine/lower/attention.h"
#include "engine/lower/matmul_trial.h"
#include "engine/lower/matmuls.h"
#include "engine/lower/verdicts.h"
#include "engine/replay/races.h"
#include "kernels/cuda/tiling.h"
#include "kernels/matmul.h"

namespace respool {

// A verdict of 0 leaves the matmul to ATen. Any other is an order along K, or one more than a candidate's index.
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

int verdict_of_order(const Matmul& matmul) { return static_cast<int>(2 * matmul.part + matmul.rounds_parts); }

void set_order(Matmul& matmul, int verdict) {
  matmul.part = verdict / 2;
  matmul.rounds_parts = verdict % 2 != 0;
}

std::vector<ReadyKernel> prepare_matmuls(const Tape& tape, std::span<const std::vector<Kernel>* const> lists) {
  std::vector<const Kernel*> kernels;
  for (const std::vector<Kernel>* list : lists) {
    for (const Kernel& kernel : *list) kernels.push_back(&kernel);
  }
  return ReadyKernel::prepare(kernels, tape.buffers, Extents::Fixed);
}

void append_tilings(const Kernel& kernel, const cuda::Limits& gpu, Tuning::Form form, size_t count,
                    std::vector<Kernel>& to) {
  const size_t at_least_of_mma = form == Tuning::Form::Mma                   ? count
                                 : form == Tuning::Form::Wgmma || count <= 2 ? 0
                                                                             : 1 + kernel.matmul.unpacks;
  std::vector<Tiling> tilings = tilings_for(kernel, gpu, true, count - at_least_of_mma);
  if (form != Tuning::Form::Wgmma)
    std::ranges::copy(tilings_for(kernel, gpu, false, count - tilings.size()), std::back_inserter(tilings));
  for (const Tiling& tiling : tilings) to.emplace_back(kernel).matmul.tiling = tiling;
}

}  // namespace

std::vector<Kernel> TrialTuner::candidates_for(const Tape& tape, const Kernel& kernel, bool one_of_each_order) const {
  constexpr size_t kCandidates = 5;
  const cuda::Limits gpu = cuda::limits(device_of_matmul(tape, kernel).index);
  const bool races = tuning_.form == Tuning::Form::Fastest && !one_of_each_order;
  std::vector<Kernel> candidates;
  append_tilings(kernel, gpu, tuning_.form, races ? kCandidates : 1, candidates);
  if (tuning_.precision == Precision::Exact) return candidates;
  for (const int64_t parts : {1, 2, 4, 8}) {
    Kernel split = kernel;
    split.matmul.part = divide_up(divide_up(kernel.matmul.depth, kSlab), parts);
    split.matmul.rounds_parts = false;
    if (split.matmul.part >= 2 && parts_of(split.matmul) == parts && split.matmul.part != kernel.matmul.part)
      append_tilings(split, gpu, tuning_.form, races ? 2 : 1, candidates);
  }
  if (!races && !one_of_each_order && !candidates.empty()) return {candidates.back()};
  return candidates;
}

bool TrialTuner::may_try(Tuning::Trials needed) {
  if (tuning_.trials < needed && (missed_ == Tuning::Trials::None || needed < missed_)) missed_ = needed;
  return tuning_.trials >= needed;
}

std::vector<TrialTuner::Question*> TrialTuner::find_untried(const Tape& tape, std::span<Question> questions) {
  std::set<std::pair<int, std::string>> seen;
  std::vector<Question*> untried;
  for (Question& question : questions) {
    if (seen.emplace(question.device.index, question.text).second && !find_verdict(question.device, question.text) &&
        may_try(Tuning::Trials::OfOwnKernels) &&
        tuning_.has_room(question.device, MatmulTrial::bytes_for(tape, question.offer))) {
      untried.push_back(&question);
    }
  }
  return untried;
}

std::vector<std::optional<Kernel>> TrialTuner::lower(const Tape& tape, const std::vector<Step>& steps) {
  std::vector<std::optional<Kernel>> matmuls(steps.size());
  std::vector<Question> questions;
  std::vector<size_t> places;
  for (size_t s = 0; s < steps.size() && tuning_.form != Tuning::Form::Aten && tuning_.form != Tuning::Form::Library;
       ++s) {
    std::optional<Kernel> kernel = steps[s].kernel ? std::nullopt : as_matmul(tape, tape.ops[steps[s].op]);
    if (!kernel || !is_small_matmul(kernel->matmul.rows, kernel->weights[0].sizes[0], kernel->matmul.depth)) continue;
    kernel->ops = {steps[s].op};
    const Device device = device_of_matmul(tape, *kernel);
    questions.push_back(
        {{std::move(*kernel), {steps[s]}}, device, tuning_.question("order", tape, {steps[s]}, device)});
    places.push_back(s);
  }
  try_orders(tape, find_untried(tape, questions));
  for (size_t i = 0; i < questions.size(); ++i) {
    Kernel& kernel = questions[i].offer.kernel;
    if (const int order = questions[i].verdict()) {
      set_order(kernel.matmul, order);
      matmuls[places[i]] = std::move(kernel);
    }
  }
  return matmuls;
}

// An epilogue can hide a sum's last bits, so each matmul is first tried without one.
void TrialTuner::try_orders(const Tape& tape, const std::vector<Question*>& questions) const {
  const auto trial_of = [&](const Question& question) {
    return MatmulTrial(tape, question.offer, tuning_.extents, tuning_.precision);
  };
  std::vector<const std::vector<Kernel>*> lists;
  for (Question* question : questions) {
    Kernel& kernel = question->offer.kernel;
    const int order =
        tuning_.precision != Precision::Exact
            ? verdict_of_order(kernel.matmul)
            : attempt_trial(question->device, [&] { return verdict_of_order(trial_of(*question).find_order()); });
    if (order > 1) {
      set_order(kernel.matmul, order);
      question->candidates = candidates_for(tape, kernel, true);
    }
    if (question->candidates.empty()) keep_verdict(question->device, question->text, std::min(order, 0));
    lists.push_back(&question->candidates);
  }
  const std::vector<ReadyKernel> kernels = prepare_matmuls(tape, lists);
  std::span<const ReadyKernel> rest(kernels);
  for (const Question* question : questions) {
    const std::span<const ReadyKernel> own = rest.first(question->candidates.size());
    rest = rest.subspan(own.size());
    if (own.empty()) continue;
    keep_verdict(question->device, question->text, attempt_trial(question->device, [&] {
                   using enum MatmulSamples;
                   MatmulTrial trial = trial_of(*question);
                   const auto passes = [&](const ReadyKernel& kernel) { return trial.is_met_by(launcher_of(kernel)); };
                   for (const MatmulSamples kind : {Cancelling, Ordinary, Tiny, Huge, Special}) {
                     if (trial.expect(kind) && !std::ranges::all_of(own, passes)) return 0;
                   }
                   return verdict_of_order(question->offer.kernel.matmul);
                 }));
  }
}

void TrialTuner::choose(const Tape& tape, std::span<MatmulOffer> offers) {
  std::vector<Question> questions;
  for (const MatmulOffer& offer : offers) {
    std::vector<Kernel> candidates = candidates_for(tape, offer.kernel, false);
    const size_t code =
        candidates.empty() ? 0 : std::hash<std::string>()(generate_cuda(candidates[0], tape.buffers).source);
    const Device device = device_of_matmul(tape, offer.kernel);
    questions.push_back({offer, device, tuning_.question(c10::str("tiling ", code), tape, offer.replaced, device),
                         std::move(candidates)});
  }
  const std::vector<Question*> untried = find_untried(tape, questions);
  std::vector<const std::vector<Kernel>*> lists(untried.size());
  std::ranges::transform(untried, lists.begin(), [](const Question* question) { return &question->candidates; });
  const std::vector<ReadyKernel> compiled_together = prepare_matmuls(tape, lists);
  for (const Question* question : untried) {
    const auto race = [&] { return race_kernels(tuning_, tape, question->offer, question->candidates); };
    keep_verdict(question->device, question->text, attempt_trial(question->device, race));
  }
  for (size_t i = 0; i < offers.size(); ++i) {
    const size_t verdict = questions[i].verdict();
    if (verdict > 0 && verdict <= questions[i].candidates.size())
      offers[i].kernel = std::move(questions[i].candidates[verdict - 1]);
  }
}

void TrialTuner::choose_algorithms(Tape& tape, std::vector<Step>& steps) {
  if (tuning_.form == Tuning::Form::Aten || tuning_.budget) return;
  std::vector<bool> is_read(tape.buffers.size());
  for (const Step& step : steps) {
    for (const BufferId buffer : step.reads(tape)) is_read[buffer] = true;
  }
  const auto is_wanted = [&](const View& view) {
    return view.buffer >= 0 && (is_read[view.buffer] || tape.buffers[view.buffer].escapes);
  };
  for (Step& step : steps) {
    const Op& op = tape.ops[step.op];
    if (!step.kernel && !op.results.empty() && !aten_call(op).algorithm &&
        std::none_of(op.results.begin() + 1, op.results.end(), is_wanted)) {
      choose_algorithm(tape, step);
    }
  }
}

void TrialTuner::choose_algorithm(Tape& tape, Step& step) {
  const Op& op = tape.ops[step.op];
  const bool takes_libraries = tuning_.form == Tuning::Form::Fastest || tuning_.form == Tuning::Form::Library;
  const std::optional<Kernel> matmul = takes_libraries ? as_matmul(tape, op) : std::nullopt;
  const auto attention = tuning_.precision == Precision::Exact ? std::nullopt : as_attention(tape, op);
  if (!matmul && !attention) return;
  const Device device = tape.buffers[op.results[0].buffer].device;
  const auto list_alternatives = [&] {
    const c10::DeviceGuard guard(torch_device(device));
    cuda::use_device(device.index);
    std::vector<Alternative> all =
        matmul ? blas_alternatives(op, *matmul, device) : attention_alternatives(tape, op, *attention);
    std::erase_if(all, [&](const Alternative& one) {
      return one.kernel ? tuning_.form == Tuning::Form::Library : !takes_libraries;
    });
    return all;
  };
  const std::string question = tuning_.question("algorithm", tape, {step}, device);
  if (!find_verdict(device, question)) {
    const bool has_own_kernels = attention && !attention_kernels(*attention).empty();
    const int64_t bytes =
        matmul ? MatmulTrial::bytes_for(tape, {*matmul, {step}}) : AttentionTrial::bytes_for(tape, op);
    if (!may_try(has_own_kernels ? Tuning::Trials::OfOwnKernels : Tuning::Trials::All) ||
        !tuning_.has_room(device, bytes))
      return;
    const auto race = [&] { return race_alternatives(tuning_, tape, step.op, list_alternatives()); };
    keep_verdict(device, question, attempt_trial(device, race));
  }
  const int verdict = find_verdict(device, question).value_or(0);
  std::vector<Alternative> alternatives = verdict > 0 ? list_alternatives() : std::vector<Alternative>();
  if (verdict <= 0 || verdict > std::ssize(alternatives)) return;
  Alternative& winner = alternatives[verdict - 1];
  step.kernel = std::move(winner.kernel);
  if (step.kernel) step.kernel->ops = {step.op};
  tape.ops[step.op] = std::move(winner.op);
}

}  // namespace respool
