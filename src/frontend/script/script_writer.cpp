#include "frontend/script/script_writer.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/names.h"
#include "base/scoped.h"
#include "engine/lower/lowering.h"
#include "frontend/device/default_device.h"

namespace respool {
namespace {

thread_local ScriptWriter* writer_of_thread = nullptr;

// Any other number that torch gives, such as a rank, is guarded.
bool gives_sizes_or_data(std::string_view name) {
  return is_one_of(name, {"shape", "size", "stride", "numel", "nelement", "sym_size", "sym_numel", "nbytes", "item",
                          "tolist", "int", "float"});
}

// A call may write at other sizes even if it did not at this one, as into an empty slice.
bool is_named_as_writing(const ScriptWriter::TorchCall& call) {
  const std::string_view name = call.name;
  const bool is_special = name.starts_with("__");
  return call.kind == Instruction::Kind::SetItem || (!is_special && name.ends_with('_')) ||
         (name.starts_with("__i") && !is_one_of(name, {"__int__", "__index__", "__invert__"})) ||
         (call.keywords && PyDict_GetItemString(call.keywords, "out"));
}

// An op that cannot fuse is worth a place in a segment only for the time that its dispatch takes. A convolution is
// left out, since a plan tries its other spelling at each size.
bool is_bound_by_host(const Tape& tape, const Op& op) {
  constexpr int64_t kSmallOnCpu = 16 << 10;  // bytes
  const auto is_quick = [&](BufferId b) {
    return !tape.buffers[b].device.is_cpu() || tape.buffers[b].bytes <= kSmallOnCpu;
  };
  return !op.traits.host_read && !op.traits.syncs && op.name != "convolution" &&
         std::ranges::all_of(op.reads(), is_quick);
}

bool has_own_functions(PyObject* tensor) { return !has_plain_functions(tensor); }

bool has_operand(const ScriptWriter::TorchCall& call, bool (*counts)(PyObject*)) {
  return holds_tensor(call.arguments, counts) || holds_tensor(call.keywords, counts);
}

}  // namespace

bool holds_tensor(PyObject* object, bool (*counts)(PyObject*), int depth) {
  constexpr int kDeepest = 8;
  if (!object || depth > kDeepest) return false;
  if (PyDict_CheckExact(object)) return holds_tensor(owned(PyDict_Values(object)).ptr(), counts, depth + 1);
  if (!PyTuple_Check(object) && !PyList_Check(object))
    return is_tensor_type(Py_TYPE(object)) && (!counts || counts(object));
  return std::ranges::any_of(items_of(object), [&](PyObject* item) { return holds_tensor(item, counts, depth + 1); });
}

ScriptWriter::ScriptWriter(Tracer& tracer, const Recording& leader, const FlatArguments& arguments,
                           const Snapshot& state, TrackedNumbers& numbers)
    : tracer_(tracer),
      leader_(leader),
      arguments_(arguments),
      state_(state),
      numbers_(numbers),
      default_device_(default_device()),
      function_modes_(function_modes()) {
  script_.registers = static_cast<Register>(arguments.objects.size());
  for (PyObject* number : arguments.numbers) {
    const Register source = script_.registers++;
    if (is_tracked(number)) {
      set_register_of_tracked(number, source);
      continue;
    }
    add({.kind = Instruction::Kind::Pin,
         .operands = {{.kind = Operand::Kind::Value, .source = source}},
         .result = {Pattern::Kind::Equal, borrowed(number)}});
  }
  script_.modes.push_back(CallMode::current());
  writer_of_thread = this;
  tracer_.on_python_frame = [this] { on_python_frame(); };
}

ScriptWriter::~ScriptWriter() {
  writer_of_thread = nullptr;
  tracer_.on_python_frame = nullptr;
}

ScriptWriter* ScriptWriter::current() {
  ScriptWriter* writer = writer_of_thread;
  const bool is_writing = writer && !writer->problem_ && !writer->is_in_call_ && writer->tracer_.is_listening();
  return is_writing && !PyThreadState_Get()->tracing ? writer : nullptr;
}

Tracer* ScriptWriter::tracer_of_thread() {
  return writer_of_thread && !writer_of_thread->tracer_.recorder().inside_op() ? &writer_of_thread->tracer_ : nullptr;
}

void ScriptWriter::refuse(const std::string& reason) {
  if (!problem_) problem_ = {reason, "", tracer_.locate()};
}

py::object ScriptWriter::track_variable(const NumberSlot& slot) {
  script_.variables.push_back({slot, script_.registers});
  return tracked_variables_.emplace_back(numbers_.make(slot.value.ptr(), script_.registers++));
}

void ScriptWriter::note_branch(Instruction& instruction) {
  using enum Instruction::Kind;
  bool is_from_data = instruction.kind == ToList || (instruction.kind == Call && instruction.ops > 0);
  const bool is_read = is_from_data;
  if (instruction.kind <= Compute)
    instruction.for_each_source([&](Register source) { is_from_data |= from_data_.contains(source); });
  if (!is_from_data) return;
  Pattern::for_each(instruction.result, [&](const Pattern& part) {
    if (part.kind != Pattern::Kind::Number) return;
    from_data_.insert(part.target);
    instruction.reads_data = is_read;
    script_.reads_floats |= is_read && part.constant.ptr() == as_object(&PyFloat_Type);
  });
  instruction.may_join &= !instruction.reads_data;
  if (!instruction.is_guard() || instruction.result.constant.is_none() || instruction.may_write || instruction.may_draw)
    return;
  instruction.is_branch = true;
  instruction.may_join = false;
  std::erase_if(maybe_alive_, [](const MadeTensor* tensor) { return tensor->pin.expired(); });
  for (const MadeTensor* tensor : maybe_alive_) instruction.alive.push_back(tensor->place);
}

void ScriptWriter::add(Instruction instruction) {
  note_branch(instruction);
  instruction.site = tracer_.locate();
  script_.instructions.push_back(std::move(instruction));
}

void ScriptWriter::pin(PyObject* tracked) {
  if (writer_of_thread && writer_of_thread->is_in_call_)
    writer_of_thread->refuse("Python inside an operator uses a number that varies");
  ScriptWriter* writer = current();
  if (!writer || !writer->pinned_.insert(register_of_tracked(tracked)).second) return;
  writer->add({.kind = Instruction::Kind::Pin,
               .operands = {writer->operand_of(tracked)},
               .result = {Pattern::Kind::Equal, borrowed(value_of_tracked(tracked))}});
}

py::object ScriptWriter::compute(PyObject* function, PyObject* arguments) {
  ScriptWriter* writer = current();
  const auto stands_for_float = [](PyObject* item) {
    return is_float(is_tracked(item) ? value_of_tracked(item) : item);
  };
  if (writer && !(writer->pins_floats && std::ranges::any_of(items_of(arguments), stands_for_float))) {
    return writer->write_compute(function, arguments);
  }
  return owned(PyObject_Call(function, pinned(arguments).ptr(), nullptr));
}

// Each layer works out the same sizes again.
py::object ScriptWriter::write_compute(PyObject* function, PyObject* arguments) {
  Instruction instruction{.kind = Instruction::Kind::Compute, .function = borrowed(function)};
  std::vector<int64_t> key = {reinterpret_cast<int64_t>(function)};
  bool has_key = true;
  for (PyObject* argument : items_of(arguments)) {
    const Operand& operand = instruction.operands.emplace_back(operand_of(argument));
    has_key = has_key && (is_tracked(argument) || is_number(argument));
    if (!has_key) continue;
    key.push_back(reinterpret_cast<int64_t>(Py_TYPE(argument)));
    is_tracked(argument) ? key.push_back(operand.source) : append_number(argument, key);
  }
  if (const auto known = computed_.find(key); has_key && known != computed_.end()) return known->second;
  py::object result;
  {
    const Scoped inside(is_in_call_, true);
    result = py::reinterpret_steal<py::object>(PyObject_Call(function, untracked(arguments).ptr(), nullptr));
  }
  if (!result) {
    refuse("it catches an error from arithmetic on sizes or numbers");
    throw py::error_already_set();
  }
  result = bind(std::move(result), true, instruction.result);
  add(std::move(instruction));
  if (has_key) computed_.emplace(std::move(key), result);
  return result;
}

Register ScriptWriter::made_register(PyObject* object) const {
  if (is_tracked(object)) return register_of_tracked(object);
  if (!is_tensor_type(Py_TYPE(object))) return -1;
  const auto found = tensors_.find(tensor_of(object).unsafeGetTensorImpl());
  return found == tensors_.end() ? -1 : found->second.place;
}

// -1 for an object that the script has no way to.
Register ScriptWriter::register_of(PyObject* object) {
  if (const Register made = made_register(object); made >= 0) return made;
  if (const int index = arguments_.index_of(object); index >= 0) return index;
  if (state_.index_of(object) < 0) return -1;
  const auto [entry, is_new] = state_registers_.try_emplace(object, script_.registers);
  if (is_new) script_.state.emplace_back(script_.registers++, object);
  return entry->second;
}

Operand ScriptWriter::sequence_operand(Operand::Kind kind, PyTypeObject* type, std::span<PyObject* const> items) {
  Operand operand{kind, borrowed(as_object(type))};
  for (PyObject* item : items) operand.items.push_back(operand_of(item));
  const auto is_constant = [](const Operand& item) { return item.kind == Operand::Kind::Constant; };
  // No call of torch's changes a list that it is given.
  return std::ranges::all_of(operand.items, is_constant) ? Operand{.constant = build_operand(operand, {})} : operand;
}

Operand ScriptWriter::operand_of(PyObject* object) {
  const ObjectKind kind = is_tracked(object) ? ObjectKind::Value : kind_of(object);
  if (is_tracked(object) || kind == ObjectKind::Tensor || kind == ObjectKind::Generator) {
    const Register source = register_of(object);
    if (source >= 0) return {.kind = Operand::Kind::Value, .source = source};
    refuse("it uses a tensor or a generator from where a script cannot follow");
  } else if (PyTuple_Check(object) || PyList_Check(object)) {
    if (Py_EnterRecursiveCall(" in an argument of torch's") != 0) throw py::error_already_set();
    const auto leave = c10::make_scope_exit(Py_LeaveRecursiveCall);
    return sequence_operand(Operand::Kind::Sequence, plain_type_of_sequence(object), items_of(object));
  } else if (PyDict_CheckExact(object) && PyDict_GET_SIZE(object) == 0) {
    return {.constant = py::dict()};
  } else if (PySlice_Check(object)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(object);
    return sequence_operand(Operand::Kind::Slice, &PySlice_Type, std::array{slice->start, slice->stop, slice->step});
  } else if (kind == ObjectKind::Value || kind == ObjectKind::Token ||
             (kind == ObjectKind::Class && is_tensor_type(reinterpret_cast<PyTypeObject*>(object))) ||
             (kind == ObjectKind::Bytes && Py_TYPE(object)->tp_hash != PyObject_HashNotImplemented &&
              std::string_view(Py_TYPE(object)->tp_name).starts_with("numpy."))) {
    return {.constant = borrowed(object)};
  } else {
    refuse(std::string("it gives torch a ") + Py_TYPE(object)->tp_name);
  }
  return {.constant = py::none()};
}

// Returns the result as the model is to get it.
py::object ScriptWriter::bind(py::object result, bool tracks_numbers, Pattern& pattern) {
  PyObject* object = result.ptr();
  if (tracks_numbers && is_number(object)) {
    pattern = {Pattern::Kind::Number, py::type::of(result), script_.registers++};
    return numbers_.make(object, pattern.target);
  }
  if (is_tensor_type(Py_TYPE(object))) {
    pattern = {Pattern::Kind::SameTensor, {}, register_of(object)};
    if (pattern.target >= 0) return result;
    pattern = {Pattern::Kind::NewTensor, py::type::of(result), script_.registers++};
    const auto& impl = tensor_of(object).getIntrusivePtr();
    maybe_alive_.push_back(
        &tensors_.emplace(impl.get(), MadeTensor{decltype(MadeTensor::pin)(impl), pattern.target}).first->second);
  } else if (PyTuple_Check(object) || PyList_Check(object)) {
    pattern = {Pattern::Kind::Sequence, py::type::of(result)};
    std::vector<py::object> items;
    for (PyObject* item : items_of(object))
      items.push_back(bind(borrowed(item), tracks_numbers, pattern.items.emplace_back()));
    if (tracks_numbers) return make_sequence(plain_type_of_sequence(object), items);
  } else if (const ObjectKind kind = kind_of(object); kind == ObjectKind::Value || kind == ObjectKind::Token) {
    pattern = {Pattern::Kind::Equal, result};
  } else {
    refuse(std::string("torch gives it a ") + Py_TYPE(object)->tp_name);
  }
  return result;
}

void ScriptWriter::check_no_ops_since_last_call() {
  if (tracer_.recorder().op_count() != ops_seen_) refuse("it reaches torch in a way that a script cannot follow");
}

// A call that torch's default device has already seen runs with no function mode, and so may any method.
int32_t ScriptWriter::mode_for(const TorchCall& call) {
  CallMode mode = CallMode::current();
  const std::vector<PyObject*> modes = function_modes();
  if (default_device() != default_device_ || (!modes.empty() && modes != function_modes_)) {
    refuse("it changes the default device or a function mode");
  }
  if (!function_modes_.empty() && (modes.empty() || !PyCFunction_Check(call.function))) {
    mode.function_modes = at::impl::TorchFunctionDisabledState::ALL_DISABLED;
  }
  // The cache of the call's own autocast block would outlast the script, which never leaves that block.
  if (mode.op != script_.modes[0].op && !tracer_.recorder().shares_autocast_cache()) mode.autocast_cache = false;
  const auto found = std::ranges::find(script_.modes, mode);
  if (found != script_.modes.end()) return static_cast<int32_t>(found - script_.modes.begin());
  script_.modes.push_back(mode);
  return static_cast<int32_t>(script_.modes.size()) - 1;
}

void ScriptWriter::note_effects(Instruction& instruction, const TorchCall& call, size_t first_op) {
  const Tape& tape = leader_.tape;
  instruction.may_write = is_named_as_writing(call);
  for (size_t i = first_op; i < std::min(tracer_.recorder().tape_size(), tape.ops.size()); ++i) {
    const Op& op = tape.ops[i];
    ++instruction.ops;
    const bool is_fusible = may_fuse(tape, op);
    instruction.fusible_ops += is_fusible;
    instruction.may_join = instruction.may_join && (is_fusible || is_bound_by_host(tape, op));
    instruction.may_draw |= op.traits.random;
    script_.has_effects |= op.traits.random;
    for (const int arg : op.written) {
      const bool is_older = tape.buffers[op.args[arg].buffer].is_external();
      instruction.may_write |= is_older;
      script_.has_effects |= is_older;
      // At another size that resizes the tensor.
      if (is_older && std::ranges::any_of(aten_call(op).handle.schema().arguments(), &c10::Argument::is_out)) {
        refuse("it gives an argument or a tensor of the model's as `out=`");
      }
    }
  }
  const bool is_plain_arithmetic = instruction.ops > 0 && instruction.fusible_ops == instruction.ops;
  const auto has = [&](std::string_view part) { return call.name.find(part) != std::string_view::npos; };
  const bool takes_rate = has("dropout") || has("attention") || has("lstm") || has("gru") || has("rnn");
  const auto note = [&](PyObject* tracked) {
    instruction.may_surprise |= takes_rate || (!is_plain_arithmetic && is_float(value_of_tracked(tracked)));
  };
  for (PyObject* given : {call.arguments, call.keywords}) {
    untracked(given, note);
    instruction.may_surprise |= holds_tensor(given, [](PyObject* tensor) { return tensor_of(tensor).numel() == 0; });
  }
}

// A composite op, and indexing, choose by sizes and strides what to call, which no instruction would guard.
void ScriptWriter::on_python_frame() {
  if (!call_ || !is_in_call_) return;
  const Recorder& recorder = tracer_.recorder();
  if (!recorder.op_in_python() && !has_operand(*call_, has_own_functions)) return;
  const bool is_indexing = call_->kind >= Instruction::Kind::GetItem && recorder.op_in_python();
  if (recorder.inside_composite_op() || is_indexing) return refuse("an op of torch's C++ calls a tensor subclass");
  check_no_ops_since_last_call();
  call_ = nullptr;
  is_in_call_ = false;
}

py::object ScriptWriter::call(const TorchCall& call, c10::function_ref<PyObject*(PyObject*, PyObject*)> run) {
  check_no_ops_since_last_call();
  Instruction instruction{.kind = call.kind, .function = borrowed(call.function)};
  const size_t first_op = tracer_.recorder().tape_size();
  py::object result;
  bool is_handed_on = false;
  {
    const Scoped inside(is_in_call_, true);
    const Scoped current(call_, &call);
    result = py::reinterpret_steal<py::object>(run(untracked(call.arguments).ptr(), untracked(call.keywords).ptr()));
    is_handed_on = !call_;
  }
  if (is_handed_on) check_no_ops_since_last_call();
  const bool has_run_ops = tracer_.recorder().op_count() != ops_seen_;
  ops_seen_ = tracer_.recorder().op_count();
  std::optional<py::error_already_set> error;
  if (!result) error.emplace();
  // The guards have the layout of the state.
  PyObject* self = call.kind <= Instruction::Kind::Property ? PyTuple_GET_ITEM(call.arguments, 0) : nullptr;
  // So have the pins that of a subclass's tensor which holds no data of its own.
  const bool is_known = self ? (state_.index_of(self) >= 0 && arguments_.index_of(self) < 0) || has_own_dispatch(self)
                             : !holds_tensor(call.arguments) && !holds_tensor(call.keywords);
  const bool gives_no_value =
      holds_tensor(result.ptr()) ? is_tensor_type(Py_TYPE(result.ptr())) && has_own_dispatch(result.ptr()) : is_known;
  if (is_handed_on || (gives_no_value && !has_run_ops)) {
    pinned(call.arguments);
    pinned(call.keywords);
    if (!error) return result;
  } else if (error) {
    refuse("it catches an error from " + std::string(call.name));
  }
  if (error) throw py::error_already_set(*error);

  for (PyObject* argument : items_of(call.arguments)) instruction.operands.push_back(operand_of(argument));
  if (call.keywords && PyDict_GET_SIZE(call.keywords) > 0) {
    instruction.keywords = py::tuple(borrowed(call.keywords));
    for (const auto& entry : py::reinterpret_borrow<py::dict>(call.keywords)) {
      instruction.operands.push_back(operand_of(entry.second.ptr()));
    }
  }
  instruction.mode = mode_for(call);
  note_effects(instruction, call, first_op);
  // Outside of its mode a subclass would get the call, and a program makes only plain tensors.
  instruction.needs_mode = has_operand(call, has_own_functions);
  instruction.may_join &=
      !instruction.needs_mode && !holds_tensor(result.ptr(), [](PyObject* made) { return !is_exactly_tensor(made); });
  result = bind(std::move(result), gives_sizes_or_data(call.name), instruction.result);
  add(std::move(instruction));
  return result;
}

Script ScriptWriter::finish(PyObject* outcome, std::vector<Edit> edits, std::span<const py::object> left) {
  check_no_ops_since_last_call();
  for (size_t i = 0; i < script_.variables.size(); ++i) {
    if (!left[i].is(tracked_variables_[i])) script_.variables[i].stored = operand_of(left[i].ptr());
  }
  if (problem_) throw FallbackReason(*problem_);
  script_.edits = std::move(edits);
  script_.outcome.emplace(outcome, arguments_, state_, [&](PyObject* object) { return made_register(object); });
  script_.op_count = ops_seen_;
  finish_script(script_, static_cast<Register>(arguments_.objects.size() + arguments_.numbers.size()));
  return std::move(script_);
}

}  // namespace respool
