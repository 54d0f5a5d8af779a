#include "engine/replay/captured_program.h"

#include <ATen/Context.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <list>
#include <map>

#include "base/names.h"
#include "engine/aten/blas_workspaces.h"
#include "engine/aten/tensors.h"
#include "engine/profile/profile.h"
#include "engine/replay/allocator_capture.h"
#include "engine/weights/paged_storage.h"
#include "kernels/cuda/copy.h"

namespace respool {
namespace {

// True unless the step is known to use no workspace that torch keeps for cuBLAS. Where cuDNN is on, it takes all
// convolutions but those of billions of elements.
bool may_use_kept_workspace(const Step& step, const Tape& tape) {
  if (step.kernel || step.on_host) return false;
  const Op& op = tape.ops[step.op];
  if (!aten_keeps_blas_workspaces()) return op.traits.foreign;
  if (op.name == "convolution") {
    const auto suits_cudnn = [](const View& view) { return is_half(view.dtype) && view.numel() < INT32_MAX; };
    return !at::globalContext().userEnabledCuDNN() || at::globalContext().deterministicCuDNN() ||
           cuda::architecture(tape.buffers[op.args[0].buffer].device.index) < 80 ||
           !std::ranges::all_of(op.args, suits_cudnn) || !suits_cudnn(op.results[0]);
  }
  return !op.traits.pointwise &&
         !starts_with_one_of(
             op.name, {"clone", "copy_", "_to_copy", "cat", "mean", "sum", "max_pool", "avg_pool", "_adaptive_avg_pool",
                       "upsample_", "constant_pad_nd", "cudnn_batch_norm", "native_batch_norm", "native_group_norm"});
}

}  // namespace

CapturedProgram::CapturedProgram(const Program& program, const Plan& plan, const Schedule& schedule,
                                 const Frame& memory, const std::vector<bool>& in_place, MemoryPools& pools)
    : program_(program),
      device_(program.accelerators()[0]),
      streams_(CaptureStreams::of(device_)),
      pool_(pools.scratch(device_.index)),
      addresses_(plan.tape.buffers.size()),
      leads_(find_leading_steps(plan, schedule)) {
  if (std::ranges::any_of(plan.steps, [&](const Step& step) { return may_use_kept_workspace(step, plan.tape); })) {
    streams_.pin_workspaces(streams_used(schedule), pools);
  }

  const std::vector<Buffer>& buffers = plan.tape.buffers;
  std::vector<bool> used(buffers.size());
  for (const Step& step : plan.steps) {
    for (BufferId b : step.touches(plan.tape)) used[b] = buffers[b].device.is_cuda() && buffers[b].bytes > 0;
  }
  with_pool(*pool_, [&] {
    const c10::StreamGuard guard(streams_.stream(0));
    Frame frame = memory.blank();
    const std::span<const Input> inputs = frame.inputs();
    for (BufferId b = 0; b < std::ssize(inputs); ++b) {
      if (used[b] && in_place[b]) in_place_.emplace_back(b, inputs[b].address());
      if (!used[b] || in_place[b]) continue;
      const auto [storage, offset] = allocate_like(device_, inputs[b].address(), buffers[b].bytes);
      frame.bind(b, storage, offset);
      note_address(b, frame);
      copied_in_.push_back(b);
      if (std::count(program.changed_buffers().begin(), program.changed_buffers().end(), b)) copied_out_.push_back(b);
    }
    bind_resident_weights(plan, frame);
    const ReplayScope scope;
    capture(plan, schedule, frame);
    for (BufferId b = 0; b < std::ssize(buffers); ++b) {
      if (!used[b] || !buffers[b].escapes) continue;
      note_address(b, frame);
      copied_out_.push_back(b);
    }
  });
  constexpr size_t kCopiesWorthKernel = 3;
  if (std::max(copied_in_.size(), copied_out_.size()) >= kCopiesWorthKernel)
    copy_kernel_ = CudaCopies::kernel(device_.index);
}

void CapturedProgram::bind_resident_weights(const Plan& plan, Frame& frame) {
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    for (BufferId b : program_.paged_weights(step)) {
      if (plan.steps[step].on_host || frame.is_bound(b)) continue;
      char* home = home_of(program_.sources()[b]);
      TORCH_CHECK(home, "a weight left the device while its graph was captured");
      frame.bind(b, borrow(device_, home, plan.tape.buffers[b].bytes));
      resident_.emplace_back(b, home);
    }
  }
}

void CapturedProgram::note_address(BufferId buffer, Frame& frame) { addresses_[buffer] = frame.address(buffer); }

void CapturedProgram::capture(const Plan& plan, const Schedule& schedule, Frame& frame) {
  for (size_t step = 0; step < plan.steps.size();) {
    if (plan.steps[step].on_host) {
      for (BufferId b : schedule[step].releases) frame.release(b);
      for (BufferId b : plan.steps[step].touches(plan.tape)) {
        const Buffer& buffer = plan.tape.buffers[b];
        if (buffer.kind == Buffer::Kind::Temporary && buffer.device.is_cuda()) note_address(b, frame);
      }
      segments_.push_back({step++, std::nullopt});
      continue;
    }
    size_t end = step;
    while (end < plan.steps.size() && !plan.steps[end].on_host) ++end;
    Segment segment{step, std::nullopt, {&schedule[step], &schedule[end - 1] + 1}};
    segment.graph = capture_steps(schedule, step, end, frame, end < plan.steps.size() ? &segment.backup : nullptr);
    segments_.push_back(std::move(segment));
    step = end;
  }
}

cuda::Graph CapturedProgram::capture_steps(const Schedule& schedule, size_t begin, size_t end, Frame& frame,
                                           StateBackup* backup) {
  std::map<size_t, cuda::Event> awaited;  // by step
  for (size_t step = begin; step < end; ++step) {
    for (int other : schedule[step].waits) awaited[other];
  }
  cuda::Event edge;
  const AllocatorCapture known_to_allocator(device_);
  cuda::Capture capture(streams_.native(0));
  edge.record(streams_.native(0));
  std::array<bool, kMaxStreams> forked = {true};
  for (size_t step = begin; step < end; ++step) {
    const ScheduledStep& slot = schedule[step];
    cuda::Stream stream = streams_.native(slot.stream);
    if (!std::exchange(forked[slot.stream], true)) edge.block(stream);
    for (int other : slot.waits) awaited.at(other).block(stream);
    for (BufferId buffer : slot.releases) frame.release(buffer);
    try {
      const c10::StreamGuard guard(streams_.stream(slot.stream));
      TORCH_CHECK(program_.run_step(step, frame, backup, leads_[step]), "it gives another layout while it is captured");
    } catch (const std::exception& error) {
      throw Uncapturable{step, summary_of(error)};
    }
    if (const auto found = awaited.find(step); found != awaited.end()) found->second.record(stream);
  }
  for (int stream = 1; stream < kMaxStreams; ++stream) {
    if (!forked[stream]) continue;
    edge.record(streams_.native(stream));
    edge.block(streams_.native(0));
  }
  return capture.finish();
}

bool CapturedProgram::accepts(std::span<const Input> inputs) const {
  return std::all_of(in_place_.begin(), in_place_.end(),
                     [&](const auto& input) { return inputs[input.first].address() == input.second; }) &&
         std::all_of(resident_.begin(), resident_.end(),
                     [&](const auto& weight) { return home_of(program_.sources()[weight.first]) == weight.second; });
}

Outcome CapturedProgram::run(Frame& frame) const {
  if (const Profile* profile = Profile::current(); profile && !profile->allows_graphs()) return program_.run(frame);
  cuda::Stream stream = current_stream(device_);
  streams_.begin_turn(stream);
  const auto end_turn = c10::make_scope_exit([&] {
    try {
      streams_.end_turn(stream);
    } catch (const cuda::Error&) {  // the device has failed, which the next op reports
    }
  });
  StateBackup backup;
  return program_.run_with_rollback(frame, backup, [&](Progress& at) { return run_segments(frame, backup, at); });
}

bool CapturedProgram::run_segments(Frame& frame, StateBackup& backup, Progress& progress) const {
  std::list<Lease> leases;
  for (const auto& [b, home] : resident_) {
    std::shared_ptr<PagedWeight> weight = paged_weight(program_.sources()[b]);
    TORCH_CHECK(weight && leases.emplace_back(std::move(weight)).address() == home, "a weight has moved");
  }
  // The last graph saves nothing, so memory must not run out after it has written.
  const bool writes = !program_.changed_buffers().empty();
  Frame results = frame.blank();
  if (writes) std::ranges::for_each(copied_out_, [&](BufferId b) { results.storage(b); });

  cuda::Stream stream = current_stream(device_);
  CudaCopies copies(copy_kernel_.get(), stream);
  for (BufferId b : copied_in_) copies.add(addresses_[b], frame.inputs()[b].address(), frame.inputs()[b].bytes);
  copies.flush();
  frame.place(addresses_);
  for (const Segment& segment : segments_) {
    if (!program_.arrive_at(segment.step, frame, progress)) return false;
    if (segment.graph) {
      const Profile::Mark mark(program_.plan(), segment.step, segment.slots);
      segment.graph->launch(stream);
      backup.append(segment.backup);
    } else if (!program_.run_step(segment.step, frame, &backup)) {
      return false;
    }
  }
  progress.step = program_.plan().steps.size();
  progress.is_final |= writes;
  frame.place({});
  for (BufferId b : copied_out_) {
    const Buffer& buffer = frame.tape().buffers[b];
    copies.add(results.address(b), addresses_[b], buffer.bytes);
    if (buffer.escapes) frame.bind(b, results.storage(b));
  }
  copies.flush();
  return true;
}

}  // namespace respool
