#include <algorithm>
#include <map>
#include <unordered_map>

#include "frontend/script/script.h"

namespace respool {
namespace {

bool gives_tensor(const Instruction& instruction) {
  bool found = false;
  Pattern::for_each(instruction.result, [&](const Pattern& part) {
    found |= part.kind == Pattern::Kind::NewTensor || part.kind == Pattern::Kind::SameTensor;
  });
  return found;
}

// Guards on the call's own sizes then fail before any work is done.
void hoist_head(Script& script, Register inputs) {
  script.is_in_head.resize(script.registers);
  std::fill_n(script.is_in_head.begin(), inputs, true);
  for (const Variable& variable : script.variables) script.is_in_head[variable.source] = true;
  std::vector<Instruction> head;
  std::vector<Instruction> body;
  for (Instruction& instruction : script.instructions) {
    bool is_early = instruction.kind <= Instruction::Kind::Property && instruction.ops == 0 &&
                    !gives_tensor(instruction) && !instruction.needs_mode;
    instruction.for_each_source([&](Register source) { is_early = is_early && script.is_in_head[source]; });
    instruction.for_each_target([&](Register target) { script.is_in_head[target] = is_early; });
    (is_early ? head : body).push_back(std::move(instruction));
  }
  script.head = head.size();
  script.instructions = std::move(head);
  std::ranges::move(body, std::back_inserter(script.instructions));
}

std::vector<int64_t> find_last_uses(const Script& script) {
  std::vector<int64_t> last(script.registers, -1);
  const auto count = std::ssize(script.instructions);
  std::vector<Register> numbers;  // of the body, so far
  for (int64_t i = 0; i < count; ++i) {
    const Instruction& instruction = script.instructions[i];
    const auto use = [&](Register source) { last[source] = i; };
    instruction.for_each_source(use);
    if (instruction.is_branch) {
      std::ranges::for_each(instruction.alive, use);
      std::ranges::for_each(numbers, use);
    }
    Pattern::for_each(instruction.result, [&](const Pattern& part) {
      if (part.kind == Pattern::Kind::Number && !script.is_in_head[part.target]) numbers.push_back(part.target);
    });
  }
  for (const int source : script.outcome->values_used()) {
    if (!script.is_in_head[source]) last[source] = count;
  }
  for (const Variable& variable : script.variables) {
    if (!variable.stored || variable.stored->source < 0 || script.is_in_head[variable.stored->source]) continue;
    last[variable.stored->source] = count;
  }
  return last;
}

void place_releases(Script& script, const std::vector<int64_t>& last) {
  const auto count = std::ssize(script.instructions);
  for (int64_t i = static_cast<int64_t>(script.head); i < count; ++i) {
    script.instructions[i].for_each_target([&](Register target) {
      (last[target] < count ? script.instructions[std::max(i, last[target])].releases : script.outputs)
          .push_back(target);
    });
  }
  for (Register source = 0; source < script.registers; ++source) {
    if (script.is_in_head[source] && std::cmp_greater_equal(last[source], script.head))
      script.passed_numbers.push_back(source);
  }
}

// Describes a segment without its registers, so that equal descriptions mean the same work.
class SegmentReader {
 public:
  void add(const Instruction& instruction) {
    words.insert(words.end(), {static_cast<int64_t>(instruction.kind), instruction.mode, address(instruction.function),
                               std::ssize(instruction.operands)});
    add_constant(instruction.keywords);
    for (const Operand& operand : instruction.operands) add(operand);
    Pattern::for_each(instruction.result, [&](const Pattern& part) {
      words.insert(words.end(), {static_cast<int64_t>(part.kind), std::ssize(part.items)});
      add_constant(part.constant);
      if (part.target >= 0) add_register(part.target, part.kind == Pattern::Kind::SameTensor);
    });
  }

  std::vector<int64_t> words;
  std::vector<Register> inputs;
  std::vector<Register> made;

 private:
  static int64_t address(const py::object& object) { return reinterpret_cast<int64_t>(object.ptr()); }

  void add(const Operand& operand) {
    words.insert(words.end(), {static_cast<int64_t>(operand.kind), std::ssize(operand.items)});
    operand.kind == Operand::Kind::Value ? add_register(operand.source, true) : add_constant(operand.constant);
    for (const Operand& item : operand.items) add(item);
  }

  // Any other constant counts by its address, which can only tell equal segments apart.
  void add_constant(const py::object& constant) {
    if (constant && is_number(constant.ptr())) {
      words.insert(words.end(), {1, address(py::type::of(constant))});
      append_number(constant.ptr(), words);
    } else if (constant && PyTuple_Check(constant.ptr())) {
      words.insert(words.end(), {2, address(py::type::of(constant)), Py_SIZE(constant.ptr())});
      for (const py::handle item : constant) add_constant(borrowed(item.ptr()));
    } else if (constant && Py_TYPE(constant.ptr()) == device_type_) {
      words.insert(words.end(), {3, static_cast<int64_t>(std::hash<std::string>()(py::str(constant)))});
    } else {
      words.insert(words.end(), {4, address(constant)});
    }
  }

  void add_register(Register place, bool is_read) {
    const auto [entry, is_new] = local_.try_emplace(place, local_.size());
    if (is_new) (is_read ? inputs : made).push_back(place);
    words.push_back(entry->second);
  }

  PyTypeObject* device_type_ = [] {
    static PyTypeObject* const type = type_named("torch", "device");
    return type;
  }();
  std::unordered_map<Register, int64_t> local_;
};

// One past the last instruction of the segment that would start here.
size_t end_of_segment(const std::vector<Instruction>& all, size_t begin) {
  size_t end = begin;
  int32_t fusible_ops = 0;  // in a row
  for (size_t next = begin; next < all.size(); ++next) {
    const Instruction& each = all[next];
    const bool has_other_mode = each.kind > Instruction::Kind::Layout && each.mode != all[begin].mode;
    const bool is_heavy = each.fusible_ops < each.ops;
    if (!each.may_join || each.may_write || each.may_draw || has_other_mode || (is_heavy && fusible_ops >= 2)) break;
    fusible_ops = is_heavy ? 0 : fusible_ops + each.ops;
    if (each.ops > 0) end = next + 1;
  }
  return end;
}

void find_segments(Script& script, const std::vector<int64_t>& last) {
  std::vector<Instruction>& all = script.instructions;
  std::map<std::vector<int64_t>, int32_t> forms;
  for (size_t begin = script.head, end = 0; begin < all.size(); begin = std::max(end, begin + 1)) {
    end = all[begin].ops > 0 ? end_of_segment(all, begin) : begin;
    int32_t ops = 0;
    for (size_t i = begin; i < end; ++i) ops += all[i].ops;
    if (ops < 2) continue;
    SegmentReader reader;
    for (size_t i = begin; i < end; ++i) reader.add(all[i]);
    Segment segment{end, 0, std::move(reader.inputs), {}};
    for (const Register made : reader.made) {
      const bool is_needed = std::cmp_greater_equal(last[made], end);
      reader.words.push_back(is_needed);
      if (is_needed) segment.outputs.push_back(made);
    }
    segment.form = forms.try_emplace(std::move(reader.words), forms.size()).first->second;
    all[begin].segment = static_cast<int32_t>(script.segments.size());
    script.segments.push_back(std::move(segment));
  }
}

}  // namespace

void finish_script(Script& script, Register inputs) {
  hoist_head(script, inputs);
  script.last_uses = find_last_uses(script);
  place_releases(script, script.last_uses);
  find_segments(script, script.last_uses);
  for (Instruction& instruction : script.instructions) instruction.alive = std::vector<Register>();
}

}  // namespace respool
