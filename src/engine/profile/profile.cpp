#include "engine/profile/profile.h"

#include <algorithm>

#include "base/add_once.h"
#include "engine/aten/observed_op.h"
#include "engine/aten/op_callbacks.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/tensors.h"
#include "engine/launch/frame.h"
#include "engine/profile/scope_paths.h"

namespace respool {
namespace {

thread_local Profile* profile_of_thread = nullptr;

template <typename Visitor>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, const Visitor& visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) for_each_tensor(value.toListRef(), visit);
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  }
}

const c10::StorageImpl* storage_under(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// A composite op, such as `reshape`, may copy.
bool always_views(const c10::OperatorHandle& handle) {
  const std::vector<c10::Argument>& returns = handle.schema().returns();
  return !returns.empty() && returns[0].alias_info() && !handle.schema().is_mutable() &&
         !handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

}  // namespace

struct Profile::RunningOp final : at::ObserverContext {
  const Operator* kind = nullptr;
  c10::SmallVector<const c10::StorageImpl*, 8> storages;  // of its arguments
  Note* note = nullptr;
  Span span;
};

Profile* Profile::of_thread() { return profile_of_thread; }

void Profile::name_module(const void* module, std::string path) {
  if (!path.empty()) modules_[module] = ScopePaths::global().label({std::move(path), true});
}

void Profile::begin(Mode mode) {
  TORCH_CHECK(!profile_of_thread, "respool: another profile is running");
  TORCH_CHECK(!has_inherited_torchs_lock(), "respool: ", kInheritedLock);
  ++running_;
  profile_of_thread = this;
  mode_ = mode;
  is_paused_ = mode == Mode::MarkPython;
  inside_ops_ = 0;
  if (sees_ops()) {
    callback_ = add_thread_callback(at::RecordFunctionCallback(on_op, after_op)
                                        .needsInputs(true)
                                        .needsOutputs(true)
                                        .scopes({at::RecordScope::FUNCTION}));
  }
  enter(-1);
}

void Profile::end() {
  if (profile_of_thread != this) return;
  while (!open_.empty()) open_.pop_back();
  if (sees_ops()) remove_callback(callback_);
  profile_of_thread = nullptr;
  --running_;
}

bool Profile::enter_python() {
  if (!std::exchange(is_paused_, false)) return false;
  open_.back().span = open_span({.scopes = {open_.back().path}});
  return true;
}

void Profile::leave_python(double microseconds) {
  for (auto scope = open_.rbegin(); scope != open_.rend(); ++scope) scope->span.reset();
  is_paused_ = true;
  python_time_ = microseconds;
}

size_t Profile::enter(int32_t label) {
  const int32_t path = label < 0 ? ScopePaths::kEmpty : ScopePaths::global().extend(open_.back().path, label);
  const bool marks = is_marking() || (mode_ == Mode::MarkCall && open_.empty());
  open_.push_back({label, path, marks ? open_span({.scopes = {path}}) : nullptr});
  return open_.size() - 1;
}

size_t Profile::enter_module(const void* module) {
  const auto found = modules_.find(module);
  return found == modules_.end() ? depth() : enter(found->second);
}

size_t Profile::enter_signpost(std::string name) { return enter(ScopePaths::global().label({std::move(name), false})); }

void Profile::leave(size_t depth) {
  while (open_.size() > std::max<size_t>(depth, 1)) open_.pop_back();
}

int32_t Profile::path_below(size_t depth) const {
  int32_t path = ScopePaths::kEmpty;
  for (depth = std::max<size_t>(depth, 1); depth < open_.size(); ++depth)
    path = ScopePaths::global().extend(path, open_[depth].label);
  return path;
}

Profile::Span Profile::open_span(Note note) {
  const std::string name = "respool#" + std::to_string(notes_.size());
  notes_.push_back(std::move(note));
  auto span = std::make_unique<at::RecordFunction>(kSpanKind);
  if (span->isActive()) span->before(std::string_view(name));
  return span;
}

const Profile::Operator& Profile::operator_of(const at::RecordFunction& function) {
  static const Operator none;
  if (const auto found = operators_.find(function.name()); found != operators_.end()) return found->second;
  const std::optional<c10::OperatorHandle> handle = operator_observed(function);
  if (!handle || handle->operator_name().name.starts_with("profiler::")) return none;
  return operators_[function.name()] = {handle, always_views(*handle) || only_allocates(*handle)};
}

std::unique_ptr<at::ObserverContext> Profile::on_op(const at::RecordFunction& function) {
  Profile* profile = profile_of_thread;
  if (!profile || profile->inside_ops_ > 0 || profile->inside_plans_ > 0 || profile->is_paused_) return nullptr;
  auto op = std::make_unique<RunningOp>();
  op->kind = &profile->operator_of(function);
  const std::optional<c10::OperatorHandle>& handle = op->kind->handle;
  if (!handle) return nullptr;
  const auto arguments = top_of(function.inputs(), handle->schema().arguments().size());
  for_each_tensor(arguments, [&](const at::Tensor& tensor) { op->storages.push_back(storage_under(tensor)); });
  if (profile->mode_ == Mode::LogWrites) {
    const Mark unseen{Mark::Run()};
    profile->undo_log_.before_op(*handle, arguments);
    return op;  // the ops inside it count too: a tensor subclass or an extension writes through those
  }
  if (!op->kind->is_idle) {
    Note note{Note::Kind::Op,
              function.name(),
              profile->scripted_site_ ? *profile->scripted_site_ : profile->locate_(),
              {profile->open_.back().path}};
    note.inputs.reserve(op->storages.size());
    for_each_tensor(arguments, [&](const at::Tensor& tensor) { note.inputs.push_back(operand_of(tensor)); });
    op->span = profile->open_span(std::move(note));
    op->note = &profile->notes_.back();
  }
  ++profile->inside_ops_;
  return op;
}

void Profile::after_op(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context && profile_of_thread) profile_of_thread->finish_op(function, *static_cast<RunningOp*>(context));
}

void Profile::finish_op(const at::RecordFunction& function, RunningOp& op) {
  op.span.reset();
  if (mode_ != Mode::LogWrites) --inside_ops_;
  const c10::FunctionSchema& schema = op.kind->handle->schema();
  bool made_any = false;
  for_each_tensor(top_of(function.outputs(), schema.returns().size()), [&](const at::Tensor& tensor) {
    const c10::StorageImpl* storage = storage_under(tensor);
    const bool is_new = !storage || std::ranges::count(op.storages, storage) == 0;
    made_any |= is_new;
    if (op.note) op.note->results.push_back(operand_of(tensor));
    if (mode_ != Mode::LogWrites) return;
    add_once(devices_, tensor.device());
    if (storage && is_new) undo_log_.note_new(tensor);
  });
  if (op.note && !made_any && !op.note->results.empty() && !schema.is_mutable()) op.note->kind = Note::Kind::Scope;
}

Profile::ScriptedCall::ScriptedCall(Profile& profile, Site site) : depth_(profile.depth()) {
  std::vector<int32_t> labels;
  ScopePaths& paths = ScopePaths::global();
  for (int32_t path = site.scope; path != ScopePaths::kEmpty; path = paths.parent_of(path)) {
    labels.push_back(paths.label(paths.last_of(path)));
  }
  // The op's note has the scopes, so they need no spans.
  std::for_each(labels.rbegin(), labels.rend(), [&](int32_t label) {
    profile.open_.push_back({label, paths.extend(profile.open_.back().path, label), nullptr});
  });
  profile.scripted_site_ = site;
}

Profile::ScriptedCall::~ScriptedCall() {
  Profile* profile = current();
  if (!profile) return;
  profile->leave(depth_);
  profile->scripted_site_.reset();
}

void Profile::Mark::open_wait(Profile& profile) {
  if (profile.mode_ < Mode::Mark || profile.is_paused_) return;
  span_ = profile.open_span({.kind = Note::Kind::Wait, .scopes = {profile.open_.back().path}});
}

void Profile::Mark::open_step(Profile& profile, const Plan& plan, size_t step, Frame& frame) {
  if (profile.is_marking()) {
    Note note = note_of_step(plan, step, profile.open_.back().path);
    if (note.site.file < 0) note.site = profile.locate_();  // a named kernel's plan has no lines
    span_ = profile.open_span(std::move(note));
  }
  if (profile.mode_ != Mode::LogWrites) return;
  for (const BufferId buffer : plan.steps[step].writes(plan.tape)) {
    if (plan.tape.buffers[buffer].is_external()) profile.undo_log_.note_write(frame.bytes(buffer));
    add_once(profile.devices_, torch_device(plan.tape.buffers[buffer].device));
  }
}

void Profile::Mark::open_graph(Profile& profile, const Plan& plan, size_t first, const Schedule& slots) {
  if (!profile.is_marking()) return;
  const int32_t scope = profile.open_.back().path;
  span_ = profile.open_span(
      {.kind = Note::Kind::Graph, .scopes = {scope}, .plan = &plan, .caller = scope, .step = first, .slots = slots});
}

}  // namespace respool
