#include "engine/record/tape_writer.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "base/add_once.h"
#include "engine/aten/collectives.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/tensors.h"
#include "engine/aten/vouched_ops.h"

namespace respool {
namespace {

constexpr int64_t kLargestRead = 4096;  // elements

bool is_number(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

const c10::OperatorHandle& clone_handle() {
  static const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
  return handle;
}

void check_operator(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = handle.operator_name().name;
  if (!is_of_aten(handle) && !is_collective(handle) &&
      (!is_vouched(name) || handle.hasTag(at::Tag::nondeterministic_seeded))) {
    throw unknown_operator(handle);
  }
  const c10::IValue* pinned = argument(handle, arguments, "pin_memory");
  if (name == "aten::_pin_memory" || (pinned && pinned->isBool() && pinned->toBool())) {
    throw FallbackReason{"it allocates pinned memory", ""};
  }
  for (const c10::IValue& value : arguments) {
    if (value.isStorage() || value.isStream()) throw FallbackReason{"it passes a storage or a stream to " + name, ""};
  }
}

}  // namespace

FallbackReason unknown_operator(const c10::OperatorHandle& handle) {
  return {
      "it calls " + handle.operator_name().name + ", an operator from outside ATen that may have effects of its own",
      Advice::for_program("If it has none, give it to respool.vouch.")};
}

int TapeWriter::add_argument(Pending& pending, const at::Tensor& tensor, bool written) {
  if (!tensor.defined()) return -1;
  if (tensor.requires_grad() && c10::GradMode::is_enabled()) {
    if (!caller_has_grad_) throw FallbackReason{"it switches gradients on", "Move that part into a module of its own."};
    throw FallbackReason{
        kGradientsAreOn,
        Advice::for_program("Call it under torch.no_grad() or torch.inference_mode(), in each thread."),
        {},
        true};
  }
  // Kernels ask whether two arguments are the same tensor, and take other paths if so.
  const auto index = static_cast<int>(pending.numbers.number_of(tensor.unsafeGetTensorImpl()));
  if (index == std::ssize(pending.tensors)) {
    pending.op.args.push_back(buffers_.view_of(tensor, Buffer::Kind::State, pending.op.site));
    pending.call->requires_grad.push_back(tensor.requires_grad());
    pending.tensors.push_back(tensor);
    pending.is_written.push_back(false);
  }
  if (written && !pending.is_written[index]) {
    pending.is_written[index] = true;
    pending.op.written.push_back(index);
  }
  return index;
}

TapeWriter::Pending TapeWriter::begin(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments,
                                      Site site) {
  using Shape = AtenCall::Hole::Shape;
  check_operator(handle, arguments);
  Pending pending{{}, std::make_shared<AtenCall>(handle), {}};
  const std::string& overload = handle.operator_name().overload_name;
  pending.op.name = std::string(base_name(handle)) + (overload.empty() ? "" : ".") + overload;
  pending.op.call = pending.call;
  pending.op.site = site;
  for (size_t position = 0; position < arguments.size(); ++position) {
    const c10::IValue& value = arguments[position];
    const bool single = value.isTensor() && value.toTensor().defined() && !is_number(value.toTensor());
    if (!single && !value.isTensorList() && !value.isOptionalTensorList()) {
      pending.call->arguments.push_back(value.isList() ? value.toList().copy() : value);
      continue;
    }
    const bool written = writes_argument(handle, arguments, position);
    const Shape list = value.isTensorList() ? Shape::List : Shape::OptionalList;
    AtenCall::Hole hole{position, single ? Shape::Tensor : list, {}};
    for (const c10::IValue& item : single ? c10::ArrayRef(&value, 1) : value.toListRef()) {
      hole.args.push_back(item.isTensor() ? add_argument(pending, item.toTensor(), written) : -1);
    }
    pending.call->holes.push_back(std::move(hole));
    pending.call->arguments.emplace_back();
  }

  const c10::IValue* offset = argument(handle, arguments, "storage_offset");
  const auto is_input = [&](const View& v) { return recording_.tape.buffers[v.buffer].kind == Buffer::Kind::Input; };
  if (offset && !offset->isNone() && std::any_of(pending.op.args.begin(), pending.op.args.end(), is_input)) {
    throw FallbackReason{"it views an argument at a fixed offset of its storage", "Leave out `storage_offset`."};
  }
  has_reshaped_older_ |= handle.hasTag(at::Tag::inplace_view) && !pending.op.args.empty() &&
                         recording_.tape.buffers[pending.op.args[0].buffer].is_external();
  if (resizes_by_values(pending.op)) {
    throw FallbackReason{std::string(base_name(handle)) + " gives its `out=` argument a shape that depends on values",
                         "Leave out `out=`."};
  }
  return pending;
}

void TapeWriter::finish(Pending pending, c10::ArrayRef<c10::IValue> results) {
  Op& op = pending.op;
  const c10::OperatorHandle& handle = pending.call->handle;
  // An op gives its `out=` argument the shape of the result.
  for (int arg : op.written) {
    op.args[arg] = buffers_.view_of(pending.tensors[arg], Buffer::Kind::State, op.site);
    if (recording_.tape.buffers[op.args[arg].buffer].is_external()) written_state_.push_back(op.args[arg].buffer);
  }

  c10::SmallVector<at::Tensor, 4> tensors;
  split_results(results, tensors, pending.call->values);
  const size_t known = recording_.tape.buffers.size();
  for (const at::Tensor& tensor : tensors) {
    View view = tensor.defined() ? buffers_.view_of(tensor, Buffer::Kind::Temporary, op.site) : View{};
    if (view.buffer < static_cast<BufferId>(known)) view = {};
    op.results.push_back(std::move(view));
  }
  op.traits = traits_of(op);
  op.traits.host_read |= pending.call->contents.defined();

  const bool only_views = op.writes().empty() && !op.results.empty();
  if (only_views) return;
  if (only_allocates(handle)) {
    for (BufferId buffer : op.writes()) uninitialized_.allocated(buffer);
    if (!at::globalContext().deterministicAlgorithms()) return;
  } else if (uninitialized_.note(op)) {
    throw FallbackReason{std::string(base_name(handle)) + " reads a tensor that no op has filled", ""};
  }
  if (op.traits.random) add_generator(op);
  packed_.add_op(std::move(op), std::move(*pending.call));
  ++size_;
}

void TapeWriter::begin_composite() { uninitialized_.enter(static_cast<BufferId>(recording_.tape.buffers.size())); }

void TapeWriter::finish_composite(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> results) {
  c10::SmallVector<at::Tensor, 4> tensors;
  torch::jit::Stack values;
  split_results(results, tensors, values);
  std::vector<BufferId> buffers;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || unsupported_kind(tensor) || tensor.numel() == 0 || !buffers_.knows(tensor)) continue;
    buffers.push_back(buffers_.view_of(tensor, Buffer::Kind::Temporary, {}).buffer);
  }
  if (!uninitialized_.leave(handle, buffers)) return;
  throw FallbackReason{std::string(base_name(handle)) + " fills a tensor where respool cannot see it", ""};
}

void TapeWriter::add_generator(const Op& op) {
  const AtenCall& call = aten_call(op);
  const c10::IValue* given = argument(call.handle, call.arguments, "generator");
  if (given && given->isGenerator() && given->toGenerator().defined()) {
    add_once(recording_.generators, given->toGenerator());
    add_once(recording_.given_generators, given->toGenerator());
    return;
  }
  for (BufferId buffer : op.writes()) {
    const c10::Device device = torch_device(recording_.tape.buffers[buffer].device);
    add_once(recording_.generators, at::globalContext().defaultGenerator(device));
  }
}

void TapeWriter::add_literal(const at::Tensor& tensor, Site site) {
  if (buffers_.knows(tensor)) return;
  if (!tensor.storage().resizable()) {
    throw FallbackReason{"it makes a tensor from a NumPy array or another buffer",
                         "Make the tensor once, outside the forward, and register it as a buffer."};
  }
  // The call may write to its tensor, so it gets a copy of the constant each time.
  const at::Tensor constant = tensor.detach().clone();
  packed_.add_constant(buffers_.view_of(constant, Buffer::Kind::Constant, site).buffer, constant.storage());
  finish(begin(clone_handle(), {constant, c10::IValue()}, site), {tensor});
}

void TapeWriter::add_read(const at::Tensor& tensor, at::Tensor contents, Site site) {
  if (tensor.numel() > kLargestRead) {
    throw FallbackReason{"it reads a large tensor into Python", "Keep the computation in tensors."};
  }
  const at::Tensor source = tensor.detach();
  contents = contents.defined() ? contents.clone() : source.clone();
  Pending pending = begin(clone_handle(), {source, c10::IValue()}, site);
  pending.call->contents = contents;
  finish(std::move(pending), {contents});
}

void TapeWriter::add_cached_cast(const at::Tensor& weight, c10::ScalarType type, const at::Tensor& result, Site site) {
  if (buffers_.knows(result)) return;
  // A plan asks for its casts before its first step.
  const BufferId source = buffers_.view_of(weight, Buffer::Kind::State, site).buffer;
  if (recording_.tape.buffers[source].kind != Buffer::Kind::State || std::ranges::count(written_state_, source) > 0) {
    throw FallbackReason{"autocast caches its cast of an argument, or of a weight that the call has written",
                         Advice::for_program("Use torch.inference_mode(), or pass cache_enabled=False to autocast.")};
  }
  recording_.casts.push_back({decltype(CachedCast::weight)(weight.getIntrusivePtr()), type,
                              buffers_.view_of(result, Buffer::Kind::Input, site)});
}

void TapeWriter::note_cacheable_cast(const at::Tensor& weight, Site site) {
  const BufferId buffer = buffers_.view_of(weight, Buffer::Kind::State, site).buffer;
  writes_before_cast_.resize(recording_.tape.buffers.size(), -1);
  std::ptrdiff_t& before = writes_before_cast_[buffer];
  if (before < 0) before = std::ssize(written_state_);
  if (std::find(written_state_.begin() + before, written_state_.end(), buffer) == written_state_.end()) return;
  throw FallbackReason{"autocast may use its cached cast of a weight that the call has since written",
                       Advice::for_program("Pass cache_enabled=False to autocast.")};
}

size_t TapeWriter::add_output(const at::Tensor& tensor) {
  const View view = buffers_.view_of(tensor, Buffer::Kind::State, {});
  Buffer& buffer = recording_.tape.buffers[view.buffer];
  buffer.escapes = buffer.kind == Buffer::Kind::Temporary;
  recording_.outputs.push_back(view);
  return recording_.outputs.size() - 1;
}

bool TapeWriter::is_temporary(const at::Tensor& tensor) {
  const std::optional<View> view = find(tensor);
  return view && recording_.tape.buffers[view->buffer].kind == Buffer::Kind::Temporary;
}

std::optional<View> TapeWriter::find(const at::Tensor& tensor) {
  return buffers_.knows(tensor) ? std::optional(buffers_.view_of(tensor, Buffer::Kind::State, {})) : std::nullopt;
}

const Recording& TapeWriter::recording() {
  packed_.unpack_into(recording_);
  return recording_;
}

Recording TapeWriter::take() {
  packed_.unpack_into(recording_);
  return std::move(recording_);
}

}  // namespace respool
