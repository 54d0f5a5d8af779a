#include "engine/exactness.h"

#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "engine/tensors.h"
#include "engine/trial.h"

namespace respool {
namespace {

constexpr size_t kMostRemembered = 4096;

struct Form {
  Op op;  // its test form
  Device device;
  std::optional<int> exact;

  bool matches(const Form& other) const {
    return device == other.device && op.name == other.op.name && op.args == other.op.args &&
           op.results == other.op.results && op.call->same_as(*other.op.call);
  }
};

}  // namespace

bool same_but_for_nans(const at::Tensor& a, const at::Tensor& b) {
  if (same_bits(a, b)) return true;
  if (a.is_complex()) return b.is_complex() && same_but_for_nans(at::view_as_real(a), at::view_as_real(b));
  const at::Tensor nans = a.isnan();
  return same_bits(nans, b.isnan()) && same_bits(a.masked_fill(nans, 0), b.masked_fill(nans, 0));
}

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
    Form form{(candidates[i].formula->whole ? shape_form : element_form)(candidates[i], false), candidates[i].device,
              std::nullopt};
    const auto found = std::find_if(forms.begin(), forms.end(), [&](const Form& other) { return form.matches(other); });
    form_of[i] = found - forms.begin();
    if (found != forms.end()) continue;
    open.emplace(forms.size(), &candidates[i]);
    forms.push_back(std::move(form));
  }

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
