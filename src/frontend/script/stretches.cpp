#include "frontend/script/stretches.h"

#include <algorithm>
#include <limits>
#include <unordered_set>

#include "base/hash.h"
#include "frontend/cpython/torch_objects.h"

namespace respool {
namespace {

constexpr int64_t kOpsWorthPlan = 4;
// A steady stretch competes with the programs of segments, and has its inputs and outputs copied.
constexpr int64_t kOpsWorthSteadyPlan = 12;

bool is_read(const Instruction& each) { return each.reads_data || each.is_branch; }

int64_t ops_between(const Script& script, size_t begin, size_t end) {
  int64_t ops = 0;
  for (size_t i = begin; i < end; ++i) ops += script.instructions[i].ops;
  return ops;
}

Stretch read_stretch(const Script& script, size_t begin, size_t end) {
  std::unordered_set<Register> known;
  Stretch stretch{end, true, ops_between(script, begin, end)};
  for (const Instruction& instruction : std::span(script.instructions).subspan(begin, end - begin)) {
    instruction.for_each_source([&](Register source) {
      if (known.insert(source).second) stretch.inputs.push_back(source);
    });
    instruction.for_each_target([&](Register target) {
      known.insert(target);
      if (std::cmp_greater_equal(script.last_uses[target], end)) stretch.outputs.push_back(target);
    });
    stretch.may_have_plan &= !instruction.may_draw;
  }
  return stretch;
}

// Each run of instructions between cuts is a stretch with a plan if it has so many ops. What is left has none.
template <typename IsCut>
std::vector<Stretch> cut_body(const Script& script, int64_t least_ops, const IsCut& is_cut) {
  std::vector<bool> is_state(script.registers);
  for (const auto& [place, object] : script.state) is_state[place] = true;
  const std::vector<Instruction>& all = script.instructions;
  std::vector<Stretch> stretches;
  for (size_t begin = script.head, end = 0; begin < all.size(); begin = end) {
    for (end = begin; end < all.size() && !is_cut(all[end]);) ++end;
    if (ops_between(script, begin, end) >= least_ops) {
      stretches.push_back(read_stretch(script, begin, end));
      std::erase_if(stretches.back().inputs, [&](Register place) { return is_state[place]; });
      continue;
    }
    end = std::max(end, begin + 1);
    if (stretches.empty() || stretches.back().may_have_plan) stretches.emplace_back();
    stretches.back().end = end;
  }
  return stretches;
}

}  // namespace

std::vector<Stretch> stretches_between_reads(const Script& script) {
  if (std::ranges::none_of(script.instructions, is_read)) return {};
  return cut_body(script, kOpsWorthPlan, is_read);
}

size_t SteadyStretches::layout_of(PyObject* value) {
  if (value && is_number(value)) return hash_of_number(value);
  std::vector<int64_t> words;
  if (value && is_tensor_type(Py_TYPE(value))) append_layout(value, words);
  return WordsHash()(words);
}

bool SteadyStretches::wants_layouts(size_t sizes) {
  constexpr int64_t kChangesInARow = 3;
  if (std::exchange(last_sizes_, sizes) == sizes) {
    changes_in_a_row_ = 0;
    earlier_ = Layouts();
    return false;
  }
  ++changes_;
  return ++changes_in_a_row_ >= kChangesInARow && changes_ >= next_look_;
}

std::vector<Stretch> SteadyStretches::add(const Script& script, Layouts layouts) {
  if (earlier_.empty()) {
    earlier_ = std::move(layouts);
    return {};
  }
  const Layouts before = std::exchange(earlier_, {});
  std::vector<Stretch> stretches = cut_body(script, kOpsWorthSteadyPlan, [&](const Instruction& each) {
    bool is_cut = is_read(each) || each.may_draw;
    const auto note = [&](Register place) { is_cut |= before[place] != layouts[place]; };
    each.for_each_source(note);
    each.for_each_target(note);
    return is_cut;
  });
  int64_t steady_ops = 0;
  for (const Stretch& stretch : stretches) steady_ops += stretch.ops;
  const bool is_most = 2 * steady_ops > ops_between(script, script.head, script.instructions.size());
  constexpr int64_t kPatience = 8;
  next_look_ = is_most ? std::numeric_limits<int64_t>::max() : changes_ * kPatience;
  return is_most ? stretches : std::vector<Stretch>();
}

}  // namespace respool
