#include "tuning/stream_choices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace respool {
namespace {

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

std::optional<bool> StreamChoices::find(const Plan& plan) {
  const bool* parallel = by_hash_.find(hash_of_work(plan));
  return parallel ? std::optional(*parallel) : std::nullopt;
}

void StreamChoices::note(const Plan& plan, bool parallel) { by_hash_.put(hash_of_work(plan), parallel); }

}  // namespace respool
