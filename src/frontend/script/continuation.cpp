#include <algorithm>

#include "frontend/script/script_run.h"

namespace respool {
namespace {

bool is_same_constant(const py::object& a, const py::object& b) {
  if (!a || !b || a.is(b)) return a.is(b);
  if (Py_TYPE(a.ptr()) != Py_TYPE(b.ptr())) return false;
  if (PySlice_Check(a.ptr())) {
    return std::ranges::all_of(std::array{"start", "stop", "step"},
                               [&](const char* part) { return is_same_constant(a.attr(part), b.attr(part)); });
  }
  if (!PyList_Check(a.ptr()) && !PyTuple_Check(a.ptr())) return is_value(a.ptr()) && same_value(a.ptr(), b.ptr());
  return std::ranges::equal(items_of(a.ptr()), items_of(b.ptr()), is_same_constant, borrowed, borrowed);
}

// Compares a run that has yet to start its body with one that has stopped, an instruction at a time.
class RunMatcher {
 public:
  RunMatcher(ScriptRun& ours, ScriptRun& theirs)
      : ours_(ours), theirs_(theirs), counterparts_(ours.values().size(), -1) {}

  bool is_same_call(const Instruction& a, const Instruction& b) const {
    return a.kind == b.kind && a.function.is(b.function) && is_same_constant(a.keywords, b.keywords) &&
           ours_.script().modes[a.mode] == theirs_.script().modes[b.mode] && are_same(a.operands, b.operands);
  }

  // Pairs the registers that the results go to.
  bool match(const Pattern& a, const Pattern& b) {
    if (a.kind != b.kind || !is_same_constant(a.constant, b.constant)) return false;
    if (a.kind == Pattern::Kind::SameTensor) return is_same_source(a.target, b.target);
    if (a.target >= 0) counterparts_[a.target] = b.target;
    return std::ranges::equal(a.items, b.items, [&](const Pattern& x, const Pattern& y) { return match(x, y); });
  }

  Register counterpart_of(Register place) const { return counterparts_[place]; }

 private:
  // What is given, and what a head has made, is there to compare.
  bool is_same_source(Register a, Register b) const {
    const py::object& value = ours_.values()[a];
    return value ? is_same_constant(value, theirs_.values()[b]) : counterparts_[a] == b;
  }

  bool are_same(const std::vector<Operand>& a, const std::vector<Operand>& b) const {
    return std::ranges::equal(a, b, [&](const Operand& x, const Operand& y) {
      return x.kind == y.kind && is_same_constant(x.constant, y.constant) && are_same(x.items, y.items) &&
             (x.kind != Operand::Kind::Value || is_same_source(x.source, y.source));
    });
  }

  ScriptRun& ours_;
  ScriptRun& theirs_;
  std::vector<Register> counterparts_;
};

}  // namespace

bool ScriptRun::has_got_far() const {
  return next_ > script_.head &&
         (next_ - script_.head) * kShareWorthKeeping > script_.instructions.size() - script_.head;
}

ScriptRun::Continuation ScriptRun::continue_from(ScriptRun& stopped) {
  const Script& other = stopped.script_;
  const size_t branch = script_.head + (stopped.next_ - other.head);
  RunMatcher matcher(*this, stopped);
  std::vector<Register> made;
  std::vector<bool> is_released(values_.size());
  for (size_t i = script_.head; i <= branch; ++i) {
    if (i == script_.instructions.size()) return Continuation::Unrelated;
    const Instruction& ours = script_.instructions[i];
    const Instruction& theirs = other.instructions[other.head + (i - script_.head)];
    if (!matcher.is_same_call(ours, theirs)) return Continuation::Unrelated;
    if (i == branch) break;
    if (!matcher.match(ours.result, theirs.result))
      return ours.is_branch ? Continuation::Hopeless : Continuation::Unrelated;
    ours.for_each_target([&](Register target) { made.push_back(target); });
    for (const Register place : ours.releases) is_released[place] = true;
  }
  std::erase_if(made, [&](Register place) { return is_released[place]; });
  if (!script_.instructions[branch].is_branch || !std::ranges::all_of(made, [&](Register place) {
        return static_cast<bool>(stopped.values_[matcher.counterpart_of(place)]);
      })) {
    return Continuation::Unrelated;
  }
  for (const Register place : made) values_[place] = std::move(stopped.values_[matcher.counterpart_of(place)]);
  stopped.can_be_continued_ = false;
  start_ = branch;
  return Continuation::Taken;
}

}  // namespace respool
