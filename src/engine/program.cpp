#include "engine/program.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <list>

#include "engine/convolutions.h"
#include "engine/lowering.h"
#include "engine/op_text.h"
#include "engine/paged_storage.h"
#include "engine/profile.h"
#include "engine/tensors.h"
#include "tape/add_once.h"

namespace respool {

std::string summary_of(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

Program::Program(Recording recording, PlanOptions options, std::string not_to_fuse)
    : recording_(std::move(recording)), options_(std::move(options)), fusion_problem_(std::move(not_to_fuse)) {
  const ReplayScope scope;
  // Checking a convolution's other spelling takes several times its memory, which a budget does not allow for.
  const bool has_budget = std::ranges::any_of(recording_.sources, [](const Source& s) { return !!paged_weight(s); });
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
  run_prologue();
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
  kernels_ = ReadyKernel::prepare(kernels, plan_.tape.buffers);
}

void Program::run_prologue() {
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
  for (const Step& step : plan_.steps) {
    for (BufferId b : step.writes(tape)) {
      if (tape.buffers[b].is_external()) add_once(changed_, b);
    }
    if (!step.kernel && tape.ops[step.op].traits.host_read) changed_early_ = changed_;
  }
  const auto is_saved = [&](BufferId b) {
    return !tape.buffers[b].is_external() || std::count(changed_early_.begin(), changed_early_.end(), b) > 0;
  };
  for (const Step& step : plan_.steps) {
    const std::vector<BufferId> writes = step.writes(tape);
    if (!std::all_of(writes.begin(), writes.end(), is_saved)) break;
    ++undoable_steps_;
  }
  for (const Buffer& buffer : tape.buffers) {
    if (!buffer.device.is_cpu()) add_once(accelerators_, buffer.device);
  }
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
    if (!buffer.is_external() || buffer.bytes == 0) continue;
    ranges.emplace_back(b < inputs.size() ? inputs[b].address() : recording_.sources[b].address, buffer.bytes);
  }
  std::sort(ranges.begin(), ranges.end());
  const auto overlap = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
  return std::adjacent_find(ranges.begin(), ranges.end(), overlap) != ranges.end();
}

bool Program::run_step(size_t step, Frame& frame) const {
  if (paged_[step].empty()) return launch_step(step, frame);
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
  return launch_step(step, frame);
}

bool Program::launch_step(size_t step, Frame& frame) const {
  const Profile::Mark mark(plan_, step, frame);
  if (kernel_of_[step] < 0) return run_op(plan_.tape.ops[plan_.steps[step].op], frame);
  kernels_[kernel_of_[step]].run(frame);
  return true;
}

Outcome Program::run(Frame& frame) const {
  return guard(frame, [&](size_t& step) {
    for (; step < plan_.steps.size(); ++step) {
      for (BufferId buffer : plan_.serial[step].releases) frame.release(buffer);
      if (!run_step(step, frame)) return false;
    }
    return true;
  });
}

Outcome Program::guard(Frame& frame, c10::function_ref<bool(size_t&)> body) const {
  const ReplayScope scope;
  const Profile::Mark mark{Profile::Mark::Run()};
  std::optional<Checkpoint> saved;
  size_t step = 0;
  Outcome outcome{Outcome::Kind::Diverged, {}, ""};
  try {
    for (BufferId buffer : changed_) frame.prepare_write(buffer);
    saved.emplace(frame, changed_early_, recording_.generators);
    if (body(step)) return {};
    TORCH_CHECK(step < undoable_steps_, "respool: ", plan_.tape.ops[plan_.steps[step].op].name,
                " gave a result of another shape than when it was recorded");
  } catch (const std::exception& error) {
    if (saved && step >= undoable_steps_ && undoable_steps_ < plan_.steps.size()) throw;
    outcome = {Outcome::Kind::Failed, {}, summary_of(error)};
  }
  if (saved) saved->restore();
  if (step < plan_.steps.size()) outcome.site = plan_.tape.ops[plan_.steps[step].op].site;
  return outcome;
}

}  // namespace respool
