#include "engine/lower/exactness.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <future>
#include <map>
#include <mutex>
#include <span>
#include <unordered_map>

#include "base/forks.h"
#include "base/lru_cache.h"
#include "engine/aten/tensors.h"
#include "engine/lower/trial.h"

namespace respool {
namespace {

constexpr size_t kMaxRemembered = 4096;

// A trial's every run takes time for all of its tests. This many still keep the compiler's threads busy.
constexpr size_t kMaxTriedTogether = 128;

struct Form {
  Op op;  // its test form
  Device device;

  bool operator==(const Form& other) const {
    return device == other.device && op.name == other.op.name && op.args == other.op.args &&
           op.results == other.op.results && op.call->same_as(*other.op.call);
  }
};

struct FormHash {
  size_t operator()(const Form& form) const { return hash_of(form.op); }
};

struct Untried {
  const Candidate* candidate;
  std::optional<int>* exact;  // where its result goes
};

void try_variants(std::span<const Untried> forms) {
  std::map<size_t, const Candidate*> open;  // by form
  for (size_t i = 0; i < forms.size(); ++i) open.emplace(i, forms[i].candidate);
  for (int variant = 0; !open.empty(); ++variant) {
    const std::unique_ptr<Trial> elements = make_element_trial();
    const std::unique_ptr<Trial> shapes = make_shape_trial();
    std::erase_if(open, [&](const auto& entry) {
      return !(entry.second->formula->whole ? shapes : elements)->add(entry.first, *entry.second, variant);
    });
    std::vector<size_t> failed = elements->run();
    for (size_t owner : shapes->run()) failed.push_back(owner);
    std::erase_if(open, [&](const auto& entry) {
      if (std::find(failed.begin(), failed.end(), entry.first) != failed.end()) return false;
      *forms[entry.first].exact = variant;
      return true;
    });
  }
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
  const at::Tensor nans = a.isnan();
  return same_bits(nans, b.isnan()) && same_bits(a.masked_fill(nans, 0), b.masked_fill(nans, 0));
}

std::vector<std::optional<int>> exact_variants(const std::vector<Candidate>& candidates) {
  static ForkSafeMutex mutex;  // not held during a trial, whose kernels may need Python's lock
  // Never destroyed, so that the cache outlives torch's own statics.
  static auto* const remembered = new LruCache<Form, std::optional<int>, FormHash>(kMaxRemembered);

  std::unordered_map<Form, std::optional<int>, FormHash> verdicts;  // not remembered if a trial throws
  std::vector<Untried> untried;
  std::vector<const std::optional<int>*> results(candidates.size());
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Candidate& candidate = candidates[i];
    if (candidate.formula->kind == Formula::Kind::Moves) continue;
    const auto [entry, is_new] = verdicts.try_emplace(
        {(candidate.formula->whole ? shape_form : element_form)(candidate, false), candidate.device});
    results[i] = &entry->second;
    if (!is_new) continue;
    const std::lock_guard lock(mutex);
    if (const std::optional<int>* known = remembered->find(entry->first)) {
      entry->second = *known;
    } else {
      untried.push_back({&candidate, &entry->second});
    }
  }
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
  const std::lock_guard lock(mutex);
  for (const auto& [form, exact] : verdicts) remembered->put(form, exact);
  return variants;
}

}  // namespace respool
