#include "plan/lane_choices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace respool {
namespace {

constexpr size_t kMostLaneChoices = 4096;

size_t hash_of_work(const Plan& plan) {
  std::string text;
  for (const Step& step : plan.steps) {
    const Op& op = plan.tape.ops[step.op];
    text += op.name;
    for (const View& view : op.args) text += fmt::format("({};{})", view.item_size, fmt::join(view.sizes, ","));
  }
  return std::hash<std::string>()(text);
}

}  // namespace

std::optional<bool> LaneChoices::find(const Plan& plan) const {
  const auto found = by_hash_.find(hash_of_work(plan));
  return found == by_hash_.end() ? std::nullopt : std::optional(found->second);
}

void LaneChoices::note(const Plan& plan, bool parallel) {
  if (by_hash_.size() == kMostLaneChoices) by_hash_.clear();
  by_hash_[hash_of_work(plan)] = parallel;
}

}  // namespace respool
