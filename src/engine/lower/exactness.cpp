#include "engine/lower/exactness.h"

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <bit>
#include <future>
#include <map>
#include <span>

#include "base/background.h"
#include "base/effort.h"
#include "engine/aten/tensors.h"
#include "engine/lower/trial.h"
#include "engine/lower/verdicts.h"

namespace respool {
namespace {

// A trial's every run takes time for all of its tests. This many still keep the compiler's threads busy.
constexpr size_t kMaxTriedTogether = 128;

// A reduction is tried once for each of ATen's orders, and each power of four of rows. The CPU spreads few rows over
// its threads in another way.
std::string question_of(const Candidate& candidate) {
  constexpr int64_t kFewRows = 16;
  if (!candidate.formula->whole) return question_about(element_form(candidate, false));
  const Reduction& order = candidate.reduction;
  if (!order) return question_about(*candidate.op);
  const int64_t rows = candidate.op->args[0].numel() / order.length;
  const bool is_cpu = candidate.device.is_cpu();
  return c10::str(question_about(*candidate.op, order.length), " rows ",
                  is_cpu && rows <= kFewRows ? -rows : static_cast<int64_t>(std::bit_width<uint64_t>(rows) / 2), " by ",
                  is_cpu ? at::get_num_threads() : 0, ' ', order.width, ' ', order.height, ' ', order.vector);
}

struct Untried {
  const Candidate* candidate;
  const std::string* question;
  std::optional<int>* exact;  // where its result goes
};

void try_variants(std::span<const Untried> forms) {
  std::map<size_t, const Candidate*> open;  // by form
  for (size_t i = 0; i < forms.size(); ++i) open.emplace(i, forms[i].candidate);
  for (int variant = 0; !open.empty(); ++variant) {
    background_checkpoint();
    const std::unique_ptr<Trial> elements = make_element_trial();
    const std::unique_ptr<Trial> shapes = make_shape_trial();
    std::erase_if(open, [&](const auto& entry) {
      return !(entry.second->formula->whole ? shapes : elements)->add(entry.first, *entry.second, variant);
    });
    const bool on_cuda = forms[0].candidate->device.is_cuda();
    std::future<void> compiling = start_beside([&] {
      if (on_cuda) cuda::ignore_others_captures();
      shapes->compile();
    });
    elements->compile();
    std::vector<size_t> failed = elements->run();
    compiling.get();
    for (size_t owner : shapes->run()) failed.push_back(owner);
    std::erase_if(open, [&](const auto& entry) {
      if (std::find(failed.begin(), failed.end(), entry.first) != failed.end()) return false;
      *forms[entry.first].exact = variant;
      return true;
    });
  }
  for (const Untried& form : forms) keep_verdict(form.candidate->device, *form.question, form.exact->value_or(-1));
}

// Trials are large enough for OpenMP, where the model's own ops may not be. A thread that has used OpenMP hangs when it
// does so again after a fork, so they leave the caller's thread as it was.
void run_on_new_thread(c10::function_ref<void()> work) {
  const at::ThreadLocalState state;
  c10::WarningHandler* warnings = c10::WarningUtils::get_warning_handler();
  std::async(std::launch::async, [&] {
    const at::ThreadLocalStateGuard same_modes(state);
    const c10::WarningUtils::WarningHandlerGuard same_warnings(warnings);
    work();
  }).get();
}

}  // namespace

bool same_but_for_nans(const at::Tensor& a, const at::Tensor& b) {
  if (same_bits(a, b)) return true;
  if (a.is_complex()) return b.is_complex() && same_but_for_nans(at::view_as_real(a), at::view_as_real(b));
  if (c10::isFloat8Type(a.scalar_type()))
    return a.dtype() == b.dtype() && same_but_for_nans(a.to(at::kFloat), b.to(at::kFloat));
  const at::Tensor nans = a.isnan();
  return same_bits(nans, b.isnan()) && same_bits(a.masked_fill(nans, 0), b.masked_fill(nans, 0));
}

std::vector<std::optional<int>> exact_variants(const std::vector<Candidate>& candidates,
                                               c10::function_ref<void()> before_trials) {
  std::map<std::pair<int, std::string>, std::optional<int>> verdicts;  // by device and question
  std::vector<Untried> untried;
  std::vector<const std::optional<int>*> results(candidates.size());
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Candidate& candidate = candidates[i];
    if (candidate.formula->kind == Formula::Kind::Moves) continue;
    const auto [entry, is_new] = verdicts.try_emplace({candidate.device.index, question_of(candidate)});
    results[i] = &entry->second;
    if (!is_new) continue;
    const std::optional<int> known = find_verdict(candidate.device, entry->first.second);
    if (!known) untried.push_back({&candidate, &entry->first.second, &entry->second});
    if (known >= 0) entry->second = known;
  }
  if (!untried.empty() && thread_effort() == Effort::ReadyOnly) throw NotReady();
  if (!untried.empty()) before_trials();
  const auto try_all = [&] {
    for (size_t first = 0; first < untried.size(); first += kMaxTriedTogether) {
      try_variants(std::span(untried).subspan(first, std::min(kMaxTriedTogether, untried.size() - first)));
    }
  };
  const auto is_on_cpu = [](const Untried& form) { return form.candidate->device.is_cpu(); };
  !untried.empty() && std::ranges::all_of(untried, is_on_cpu) ? run_on_new_thread(try_all) : try_all();

  std::vector<std::optional<int>> variants;
  variants.reserve(candidates.size());
  for (const std::optional<int>* result : results) variants.push_back(result ? *result : 0);
  return variants;
}

}  // namespace respool
