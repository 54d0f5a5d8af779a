#include "engine/replay/program.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <list>

#include "base/add_once.h"
#include "base/effort.h"
#include "engine/aten/cached_casts.h"
#include "engine/aten/op_text.h"
#include "engine/aten/private_generators.h"
#include "engine/aten/tensors.h"
#include "engine/lower/convolutions.h"
#include "engine/lower/lowering.h"
#include "engine/profile/profile.h"
#include "engine/weights/paged_storage.h"

namespace respool {

namespace {

std::vector<ReadyKernel> prepare_kernels(const Plan& plan) {
  std::vector<const Kernel*> kernels;
  for (const Step& step : plan.steps) {
    if (step.kernel) kernels.push_back(&*step.kernel);
  }
  return ReadyKernel::prepare(kernels, plan.tape.buffers, plan.extents);
}

// Trials seldom fail, so the plan's own kernels are compiled meanwhile. The tape has been through the passes before
// fusion.
std::future<void> compile_ahead(Tape tape, Lowerings expected, PlanOptions options) {
  if (std::ranges::none_of(accelerators_of(tape), &Device::is_cuda)) return {};
  options.remove_dead_ops = options.merge_repeated_ops = options.fold_constants = false;
  options.tuner = nullptr;
  options.lower = [expected = std::move(expected)](Tape&) { return expected; };
  return start_beside([tape = std::move(tape), options = std::move(options)]() mutable {
    cuda::ignore_others_captures();
    prepare_kernels(make_plan(std::move(tape), options));
  });
}

}  // namespace

Program::Program(Recording recording, PlanOptions options, std::string not_to_fuse)
    : recording_(with_casts_as_inputs(std::move(recording))),
      options_(std::move(options)),
      fusion_problem_(std::move(not_to_fuse)) {
  const ReplayScope scope;
  options_.saves_memory =
      std::ranges::any_of(recording_.sources, [](const ExternalBuffer& s) { return !!paged_weight(s); });
  try {
    compile();
  } catch (const cuda::Error& error) {
    fusion_problem_ = summary_of(error);
    compile();
  }
  if (thread_effort() != Effort::Background) run_prologue();
  find_effects();
  find_waiting_steps();
  find_paged_weights();
}

std::vector<ListedFile> Program::list(const std::function<std::string(Site)>& where) const {
  const ReplayScope scope;
  std::future<void> ahead;
  FailedTrials failed;
  return list_passes(recording_.tape, with_fusion(ahead, failed), plan_, {arguments_text, where});
}

PlanOptions Program::with_fusion(std::future<void>& ahead, FailedTrials& failed) const {
  PlanOptions options = options_;
  if (!fusion_problem_.empty()) {
    options.tuner = nullptr;
    return options;
  }
  options.lower = [&](Tape& tape) {
    // Checking a convolution's other spelling takes several times its memory.
    if (!options_.saves_memory && options_.tuner && convolves_as_matmuls_) convolve_as_matmuls(tape, *options_.tuner);
    if (!options_.saves_memory) convolve_channels_last(tape, failed);
    return lower(tape, failed, [&](const Lowerings& expected) { ahead = compile_ahead(tape, expected, options_); });
  };
  return options;
}

void Program::compile() {
  std::future<void> ahead;
  plan_ = make_plan(recording_.tape, with_fusion(ahead, failed_trials_));
  if (ahead.valid()) ahead.wait();
  if (has_unfused_convolution_matmul(plan_)) {
    convolves_as_matmuls_ = false;
    return compile();
  }
  kernels_ = prepare_kernels(plan_);
  has_matmuls_ = respool::has_matmuls(plan_);
  kernel_of_.clear();
  for (int kernels = 0; const Step& step : plan_.steps) kernel_of_.push_back(step.kernel ? kernels++ : -1);
}

// A matmul reads its weights before it waits, so whatever wrote them before the run must have ended.
void Program::find_waiting_steps() {
  std::vector<Device> seen;
  for (size_t step = 0; has_matmuls_ && step < plan_.steps.size(); ++step) {
    if (!plan_.steps[step].kernel) continue;
    const Device device = plan_.tape.buffers[plan_.steps[step].writes(plan_.tape)[0]].device;
    if (std::ranges::count(seen, device) == 0) waiting_steps_.push_back(step);
    add_once(seen, device);
  }
}

void Program::run_prologue() {
  const ReplayScope scope;
  const Tape& prologue = plan_.prologue;
  Frame frame(prologue, recording_.sources, {});
  frame.poison();
  std::vector<const Op*> last_user(prologue.buffers.size());
  for (const Op& op : prologue.ops) {
    for (BufferId b : op.reads()) last_user[b] = &op;
  }
  for (const Op& op : prologue.ops) {
    TORCH_CHECK(run_op(op, frame), op.name, " gave another result than when it was recorded");
    for (BufferId b : op.reads()) {
      if (last_user[b] == &op && !prologue.buffers[b].escapes) frame.release(b);
    }
  }
  for (BufferId b = 0; b < std::ssize(prologue.buffers); ++b) {
    if (plan_.tape.buffers[b].kind == Buffer::Kind::Constant) recording_.sources[b].constant = frame.storage(b);
  }
  plan_.prologue = {};
}

void Program::find_effects() {
  const Tape& tape = plan_.tape;
  std::vector<bool> is_changed(tape.buffers.size());
  for (const Step& step : plan_.steps) {
    for (BufferId b : step.writes(tape)) {
      if (tape.buffers[b].is_external() && !is_changed[b]) changed_.push_back(b);
      is_changed[b] = true;
    }
  }
  written_ = find_written_parts(plan_);
  // Atomic steps fail before they write, if at all.
  const auto is_atomic = [&](const Step& step) {
    return step.kernel || (tape.ops[step.op].traits.pointwise && !tape.ops[step.op].traits.may_raise);
  };
  saving_steps_ = plan_.steps.size() - (!plan_.steps.empty() && is_atomic(plan_.steps.back()));
  const auto communicates = [&](const Step& step) { return !step.kernel && tape.ops[step.op].traits.collective; };
  first_collective_ = std::ranges::find_if(plan_.steps, communicates) - plan_.steps.begin();
  accelerators_ = accelerators_of(tape);
}

int64_t Program::backup_bytes() const {
  int64_t bytes = 0;
  for (const std::vector<WrittenPart>& parts : std::span(written_).first(saving_steps_)) {
    for (const WrittenPart& part : parts) bytes += part.bytes();
  }
  return bytes;
}

int64_t Program::bytes_held() const {
  constexpr int64_t kBytesPerOp = 2 << 10;
  constexpr int64_t kBytesPerStep = 8 << 10;  // with its node in a graph
  int64_t bytes = kBytesPerOp * std::ssize(recording_.tape.ops) + kBytesPerStep * std::ssize(plan_.steps);
  for (const Buffer& buffer : plan_.tape.buffers) bytes += buffer.kind == Buffer::Kind::Constant ? buffer.bytes : 0;
  return bytes;
}

void Program::find_paged_weights() {
  for (const Step& step : plan_.steps) {
    paged_.emplace_back();
    for (BufferId b : step.reads(plan_.tape)) {
      if (plan_.tape.buffers[b].kind == Buffer::Kind::State && paged_weight(recording_.sources[b]))
        add_once(paged_.back(), b);
    }
  }
}

std::vector<at::Tensor> Program::new_outputs(Frame& frame) const {
  std::vector<at::Tensor> tensors;
  for (const View& view : outputs()) {
    if (plan_.tape.buffers[view.buffer].escapes) tensors.push_back(frame.tensor(view));
  }
  return tensors;
}

void Program::wait() const { std::for_each(accelerators_.begin(), accelerators_.end(), synchronize); }

bool Program::has_hidden_aliases(std::span<const Input> inputs) const {
  if (changed_.empty()) return false;
  std::vector<std::pair<const char*, int64_t>> ranges;
  for (size_t b = 0; b < plan_.tape.buffers.size(); ++b) {
    const Buffer& buffer = plan_.tape.buffers[b];
    if ((b >= inputs.size() && buffer.kind != Buffer::Kind::State) || buffer.bytes == 0) continue;
    ranges.emplace_back(b < inputs.size() ? inputs[b].address() : recording_.sources[b].address, buffer.bytes);
  }
  std::sort(ranges.begin(), ranges.end());
  const auto overlap = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
  return std::adjacent_find(ranges.begin(), ranges.end(), overlap) != ranges.end();
}

// Python cannot take over a call that has communicated, so from then on signals wait for its end.
bool Program::arrive_at(size_t step, const Frame& frame, Progress& progress) const {
  progress.step = step;
  if (!progress.is_final && !progress.poll_signals()) return false;
  progress.is_final |= step == first_collective_ && !frame.is_private();
  return true;
}

bool Program::run_step(size_t step, Frame& frame, StateBackup* backup, bool leads) const {
  if (paged_[step].empty()) return launch_step(step, frame, backup, leads);
  std::list<Lease> leases;
  std::vector<BufferId> bound;
  const auto unbind = c10::make_scope_exit([&] {
    for (BufferId b : bound) frame.release(b);
  });
  for (BufferId b : paged_[step]) {
    std::shared_ptr<PagedWeight> weight = frame.is_bound(b) ? nullptr : paged_weight(recording_.sources[b]);
    if (!weight) continue;
    const Buffer& buffer = plan_.tape.buffers[b];
    frame.bind(b, borrow(buffer.device, leases.emplace_back(std::move(weight)).address(), buffer.bytes));
    bound.push_back(b);
  }
  return launch_step(step, frame, backup, leads);
}

bool Program::launch_step(size_t step, Frame& frame, StateBackup* backup, bool leads) const {
  const Profile::Mark mark(plan_, step, frame);
  if (backup) backup->save(written_[step], frame);
  if (kernel_of_[step] >= 0) {
    kernels_[kernel_of_[step]].run(frame, {.follows = std::ranges::count(waiting_steps_, step) == 0, .leads = leads});
    return true;
  }
  const Op& op = plan_.tape.ops[plan_.steps[step].op];
  const auto run = [&] { return run_op(op, frame); };
  if (!op.traits.random || !backup) return run();
  return frame.is_private() ? frame.generators()->draw(run) : backup->draw(recording_.generators, run);
}

Outcome Program::add_cached_casts(Frame& frame) const {
  const size_t count = frame.inputs().size();
  if (recording_.casts.empty() || std::cmp_less(recording_.casts[0].result.buffer, count)) return {};
  std::vector<Input> inputs(frame.inputs().begin(), frame.inputs().end());
  try {
    if (!append_cached_casts(recording_, inputs)) return {Outcome::Kind::Diverged, {}, ""};
  } catch (const std::exception& error) {
    return {Outcome::Kind::Failed, {}, summary_of(error)};
  }
  frame.set_inputs(std::move(inputs));
  return {};
}

Outcome Program::run(Frame& frame) const {
  StateBackup backup;
  return run(frame, backup);
}

Outcome Program::run(Frame& frame, StateBackup& backup) const {
  return run_with_rollback(frame, backup, [&](Progress& progress) {
    for (size_t step = 0; step < plan_.steps.size(); ++step) {
      for (BufferId buffer : plan_.serial[step].releases) frame.release(buffer);
      if (!arrive_at(step, frame, progress)) return false;
      if (!run_step(step, frame, step < saving_steps_ || frame.is_private() ? &backup : nullptr)) return false;
    }
    return true;
  });
}

Outcome Program::run_with_rollback(Frame& frame, StateBackup& backup, c10::function_ref<bool(Progress&)> body) const {
  const ReplayScope scope;
  const Profile::Mark mark{Profile::Mark::Run()};
  Progress progress{{backup, &frame}};
  Outcome outcome{Outcome::Kind::Diverged, {}, ""};
  try {
    for (BufferId buffer : changed_) frame.prepare_write(buffer);
    if (body(progress)) return {};
    TORCH_CHECK(!progress.is_final, "an op after a collective gave another layout than when it was recorded");
  } catch (const std::exception& error) {
    if (progress.is_final) throw;
    outcome = {Outcome::Kind::Failed, {}, summary_of(error)};
  } catch (const Interrupt&) {
    backup.restore(&frame);
    throw;
  }
  backup.restore(&frame);
  if (progress.step < plan_.steps.size()) outcome.site = plan_.tape.ops[plan_.steps[progress.step].op].site;
  return outcome;
}

}  // namespace respool
