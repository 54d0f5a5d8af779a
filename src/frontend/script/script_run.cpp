#include "frontend/script/script_run.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <algorithm>

#include "engine/aten/recording_pause.h"
#include "engine/launch/op_backup.h"
#include "engine/profile/profile.h"
#include "frontend/budget/raw_access.h"
#include "frontend/cpython/errors.h"
#include "frontend/script/segment_programs.h"

namespace respool {

py::object build_operand(const Operand& operand, std::span<const py::object> values) {
  if (operand.kind == Operand::Kind::Constant) return operand.constant;
  if (operand.kind == Operand::Kind::Value) return values[operand.source];
  c10::SmallVector<py::object, 6> items;
  for (const Operand& item : operand.items) items.push_back(build_operand(item, values));
  if (operand.kind == Operand::Kind::Slice) return owned(PySlice_New(items[0].ptr(), items[1].ptr(), items[2].ptr()));
  return make_sequence(reinterpret_cast<PyTypeObject*>(operand.constant.ptr()), {items.data(), items.size()});
}

py::object with_recorded_values(py::object list, const Recorder& recorder) {
  const at::Tensor recorded = recorder.last_read();
  if (!recorded.defined()) return list;
  const RecordingPause pause;
  return wrap(recorded).attr("tolist")();
}

ScriptRun::ScriptRun(const Script& script, const FlatArguments& arguments, bool as_recorded)
    : script_(script),
      arguments_(arguments),
      values_(script.registers),
      held_(script.outcome->hold_state()),
      start_(script.head),
      end_(script.instructions.size()),
      outputs_(&script.outputs) {
  const auto numbers = std::ranges::transform(arguments.objects, values_.begin(), borrowed).out;
  std::ranges::transform(arguments.numbers, numbers, borrowed);
  for (const auto& [target, object] : script.state) values_[target] = borrowed(object);
  for (const Variable& variable : script.variables) {
    held_.push_back(borrowed(variable.slot.dict));
    const NumberSlot& slot = variable.slot;
    values_[variable.source] = as_recorded ? slot.value : borrowed(PyDict_GetItem(slot.dict, slot.key.ptr()));
    initial_.push_back(values_[variable.source]);
  }
}

bool ScriptRun::run_head() {
  const auto has_its_type = [&](const Variable& variable) {
    const py::object& value = values_[variable.source];
    return value && Py_TYPE(value.ptr()) == Py_TYPE(variable.slot.value.ptr()) && is_number(value.ptr());
  };
  if (!std::ranges::all_of(script_.variables, has_its_type)) return false;
  for (next_ = 0; next_ < script_.head; ++next_) {
    if (!execute(script_.instructions[next_], nullptr)) return false;
  }
  return true;
}

void ScriptRun::enter_mode(int32_t mode) {
  if (mode != mode_) script_.modes[mode].enter(script_.modes[std::exchange(mode_, mode)]);
}

bool ScriptRun::run_body(const Way& way) {
  bool is_done = false;
  try {
    const auto leave = c10::make_scope_exit([&] { enter_mode(0); });
    is_done = run_instructions(way);
  } catch (...) {
    const RecordingPause pause;
    backup_.restore(nullptr);
    throw;
  }
  const RecordingPause pause;
  can_be_continued_ = !is_done && !has_raised_ && backup_.is_empty() && script_.instructions[next_].is_branch;
  is_done ? void(start_ = end_) : backup_.restore(nullptr);
  return is_done;
}

bool ScriptRun::run_instructions(const Way& way) {
  const std::vector<Instruction>& all = script_.instructions;
  SignalPoll poll_signals(backup_, nullptr);
  const auto note_layout = [&](Register place) {
    (*way.layouts)[place] = SteadyStretches::layout_of(values_[place].ptr());
  };
  for (next_ = start_; next_ < end_;) {
    const Instruction& instruction = all[next_];
    if (instruction.ops > 0) {
      std::optional<RecordingPause> pause;
      if (way.recorder) pause.emplace();
      if (!poll_signals()) return false;
    }
    size_t end = next_ + 1;
    std::optional<bool> is_done;
    if (instruction.segment >= 0 && way.segments && script_.segments[instruction.segment].end <= end_) {
      enter_mode(instruction.mode);
      is_done = way.segments->run(script_.segments[instruction.segment], *this);
      if (is_done) end = script_.segments[instruction.segment].end;
    }
    if (!(is_done ? *is_done : execute(instruction, way.recorder))) return false;
    if (way.layouts) {
      instruction.for_each_source(note_layout);
      instruction.for_each_target(note_layout);
    }
    for (; next_ < end; ++next_) {
      for (const Register place : all[next_].releases) values_[place] = {};
    }
  }
  return true;
}

bool ScriptRun::run_unfused(const Segment& segment, Recorder& recorder) {
  for (size_t i = next_; i < segment.end; ++i) {
    const Instruction& instruction = script_.instructions[i];
    if (!execute(instruction, &recorder)) return false;
    for (const Register place : instruction.releases) {
      if (std::ranges::count(segment.inputs, place) == 0) values_[place] = {};
    }
  }
  return true;
}

bool ScriptRun::is_older(const c10::StorageImpl* storage) {
  if (older_.empty()) {
    for (PyObject* tensor : arguments_.tensors) older_.insert(storage_identity(tensor));
    for (const auto& [place, object] : script_.state) {
      if (is_tensor_type(Py_TYPE(object))) older_.insert(storage_identity(object));
    }
  }
  return older_.contains(storage);
}

bool ScriptRun::needs_backup(const Instruction& instruction) {
  bool needs = instruction.may_draw || instruction.may_surprise;
  if (!instruction.may_write || needs) return needs;
  instruction.for_each_source([&](Register source) {
    PyObject* value = values_[source].ptr();
    needs |= is_tensor_type(Py_TYPE(value)) && is_older(static_cast<const c10::StorageImpl*>(storage_identity(value)));
  });
  return needs;
}

PyObject* ScriptRun::evaluate(const Instruction& instruction, Recorder* recorder) {
  c10::SmallVector<py::object, 8> made;
  c10::SmallVector<PyObject*, 8> operands;
  for (const Operand& operand : instruction.operands) {
    if (operand.kind > Operand::Kind::Value) made.push_back(build_operand(operand, values_));
    operands.push_back(operand.kind == Operand::Kind::Constant ? operand.constant.ptr()
                       : operand.kind == Operand::Kind::Value  ? values_[operand.source].ptr()
                                                               : made.back().ptr());
  }
  PyObject* function = instruction.function.ptr();
  switch (instruction.kind) {
    case Instruction::Kind::Pin:
      return Py_NewRef(operands[0]);
    case Instruction::Kind::Property:
      return Py_TYPE(function)->tp_descr_get(function, operands[0], as_object(Py_TYPE(operands[0])));
    case Instruction::Kind::GetItem:
      return PyObject_GetItem(operands[0], operands[1]);
    case Instruction::Kind::SetItem:
      return PyObject_SetItem(operands[0], operands[1], operands[2]) == 0 ? Py_NewRef(Py_None) : nullptr;
    case Instruction::Kind::ToList:
      if (!recorder) break;
      recorder->note_read(tensor_of(operands[0]));
      if (PyObject* list = PyObject_CallOneArg(function, operands[0]))
        return with_recorded_values(owned(list), *recorder).release().ptr();
      return nullptr;
    default:
      break;
  }
  PyObject* keywords = instruction.keywords.ptr();
  return PyObject_Vectorcall(function, operands.data(), operands.size() - (keywords ? Py_SIZE(keywords) : 0), keywords);
}

bool ScriptRun::bind(const Instruction& instruction, const Pattern& pattern, PyObject* result) {
  switch (pattern.kind) {
    case Pattern::Kind::Equal:
      return same_value(pattern.constant.ptr(), result);
    case Pattern::Kind::SameTensor:
      return values_[pattern.target].ptr() == result;
    case Pattern::Kind::Sequence:
      if (as_object(Py_TYPE(result)) != pattern.constant.ptr() || Py_SIZE(result) != std::ssize(pattern.items))
        return false;
      for (size_t i = 0; i < pattern.items.size(); ++i) {
        if (!bind(instruction, pattern.items[i], PySequence_Fast_GET_ITEM(result, i))) return false;
      }
      return true;
    case Pattern::Kind::Number:
      if (as_object(Py_TYPE(result)) != pattern.constant.ptr() || !is_number(result)) return false;
      break;
    case Pattern::Kind::NewTensor: {
      bool is_new = as_object(Py_TYPE(result)) == pattern.constant.ptr();
      for (const Operand& operand : instruction.operands) {
        Operand::for_each_source(operand, [&](Register source) { is_new = is_new && values_[source].ptr() != result; });
      }
      if (!is_new) return false;
    }
  }
  values_[pattern.target] = borrowed(result);
  return true;
}

bool ScriptRun::execute(const Instruction& instruction, Recorder* recorder) {
  std::optional<Profile::ScriptedCall> scopes;
  std::optional<OpBackup> backup;
  std::optional<RawAccessScope> raw_access;  // the kernel of an operator that is vouched for may take pointers
  if (!instruction.may_join) raw_access.emplace();
  const auto is_older_storage = [&](const c10::StorageImpl* storage) { return is_older(storage); };
  if ((instruction.kind > Instruction::Kind::Layout || instruction.needs_mode) && next_ >= script_.head) {
    enter_mode(instruction.mode);
    if (Profile* profile = Profile::current()) scopes.emplace(*profile, instruction.site);
    // A mock run writes nothing.
    if (needs_backup(instruction) && !(recorder && recorder->is_mock())) backup.emplace(backup_, is_older_storage);
  }
  const auto result = py::reinterpret_steal<py::object>(evaluate(instruction, recorder));
  if (result) return bind(instruction, instruction.result, result.ptr());
  const py::error_already_set error;
  if (is_interrupt(error) || is_from_signal_handler(error)) throw py::error_already_set(error);
  has_raised_ = true;
  return false;
}

py::list ScriptRun::outputs() const {
  py::list outputs;
  for (const Register source : *outputs_) outputs.append(values_[source]);
  return outputs;
}

void ScriptRun::take_outputs(const py::object& outputs) {
  auto output = items_of(outputs.ptr()).begin();
  for (const Register target : *outputs_) values_[target] = borrowed(*output++);
  // The stretches before this one have left values.
  for (size_t i = start_; outputs_ != &script_.outputs && i < end_; ++i) {
    for (const Register place : script_.instructions[i].releases) values_[place] = {};
  }
  next_ = start_ = end_;
}

std::vector<py::object> ScriptRun::stores() const {
  std::vector<py::object> stores;
  stores.reserve(script_.variables.size());
  for (const Variable& variable : script_.variables) {
    stores.push_back(variable.stored ? build_operand(*variable.stored, values_) : py::object());
  }
  return stores;
}

bool ScriptRun::has_variable_moved() const {
  const auto is_unmoved = [](const Variable& variable, const py::object& initial) {
    return !variable.stored || PyDict_GetItem(variable.slot.dict, variable.slot.key.ptr()) == initial.ptr();
  };
  return !std::ranges::equal(script_.variables, initial_, is_unmoved);
}

void ScriptRun::commit(const py::object& outcome) {
  auto contents = items_of(outcome.ptr()).begin();
  for (const Edit& edit : script_.edits) make_edit(arguments_.objects[edit.object], edit.part, *++contents);
  std::vector<py::object> stores = this->stores();
  const std::vector<Variable>& variables = script_.variables;
  const auto now = [&](size_t i) { return PyDict_GetItem(variables[i].slot.dict, variables[i].slot.key.ptr()); };
  const auto has_moved = [&](size_t i) { return stores[i] && now(i) != initial_[i].ptr(); };
  std::vector<size_t> moved;
  for (size_t i = 0; i < stores.size(); ++i) {
    if (has_moved(i)) moved.push_back(i);
  }
  for (const size_t i : moved) values_[variables[i].source] = borrowed(now(i));
  const bool is_redone = !moved.empty() && run_head();
  for (const size_t i : moved) {
    const Operand& stored = *variables[i].stored;
    const bool follows = is_redone && stored.source >= 0 && script_.is_in_head[stored.source];
    stores[i] = follows ? values_[stored.source] : py::object();
  }
  for (size_t i = 0; i < stores.size(); ++i) {
    const NumberSlot& slot = script_.variables[i].slot;
    if (stores[i] && PyDict_SetItem(slot.dict, slot.key.ptr(), stores[i].ptr()) != 0) throw py::error_already_set();
  }
}

}  // namespace respool
