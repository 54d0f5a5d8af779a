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

Program::Program(Recording recording, PlanOptions options, std::string not_to_fuse)
    : recording_(with_casts_as_inputs(std::move(recording))),
      options_(std::move(options)),
      fusion_problem_(std::move(not_to_fuse)) {
  const ReplayScope scope;
  // Checking a convolution's other spelling takes several times its memory, which a budget does not allow for.
  const bool has_budget =
      std::ranges::any_of(recording_.sources, [](const ExternalBuffer& s) { return !!paged_weight(s); });
  const auto spell_and_lower = [has_budget](Tape& tape) {
    if (!has_budget) convolve_channels_last(tape);
    return lower(tape);
  };
  try {
    if (fusion_problem_.empty()) options_.lower = spell_and_lower;
    compile();
  } catch (const cuda::Error& error) {
    fusion_problem_ = summary_of(error);
    options_.lower = nullptr;
    compile();
  }
  if (thread_effort() != Effort::Background) run_prologue();
  find_effects();
  find_paged_weights();
}

std::vector<ListedFile> Program::list(const std::function<std::string(Site)>& where) const {
  const ReplayScope scope;
  return list_passes(recording_.tape, options_, plan_, {arguments_text, where});
}

void Program::compile() {
  plan_ = make_plan(recording_.tape, options_);
  std::vector<const Kernel*> kernels;
  kernel_of_.clear();
  for (const Step& step : plan_.steps) {
    kernel_of_.push_back(step.kernel ? static_cast<int>(kernels.size()) : -1);
    if (step.kernel) kernels.push_back(&*step.kernel);
  }
  kernels_ = ReadyKernel::prepare(kernels, plan_.tape.buffers, plan_.extents);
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

bool Program::run_step(size_t step, Frame& frame, StateBackup* backup) const {
  if (paged_[step].empty()) return launch_step(step, frame, backup);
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
  return launch_step(step, frame, backup);
}

bool Program::launch_step(size_t step, Frame& frame, StateBackup* backup) const {
  const Profile::Mark mark(plan_, step, frame);
  if (backup) backup->save(written_[step], frame);
  if (kernel_of_[step] >= 0) {
    kernels_[kernel_of_[step]].run(frame);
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
    for (size_t& step = progress.step; step < plan_.steps.size(); ++step) {
      for (BufferId buffer : plan_.serial[step].releases) frame.release(buffer);
      if (!progress.poll_signals()) return false;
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
