#include "engine/replay/dry_run.h"

#include <algorithm>
#include <limits>

#include "base/stopwatch.h"
#include "engine/aten/tensors.h"

namespace respool {
namespace {

constexpr int kMaxTimedRuns = 6;
constexpr double kTimingBudget = 20e3;  // microseconds

std::vector<at::Tensor> results_on_host(const Program& program, Frame& frame, const StateBackup& written) {
  std::vector<at::Tensor> results = program.new_outputs(frame);
  for (at::Tensor& result : results) result = result.cpu();
  for (at::Tensor& part : written.read(frame)) results.push_back(std::move(part));
  return results;
}

}  // namespace

DryRun::DryRun(const Program& program, std::span<const Input> inputs)
    : program_(program),
      real_(program.frame(inputs)),
      sources_(program.sources()),
      generators_(program.generators()),
      results_(program.frame(inputs)) {
  if (outcome_ = program.add_cached_casts(real_); !outcome_.done()) return;
  inputs_.assign(real_.inputs().begin(), real_.inputs().end());
  copy_written_buffers();
  results_ = new_frame();
  results_.poison();
}

const Outcome& DryRun::run(CollectiveLog* log) {
  if (!outcome_.done()) return outcome_;
  results_.use_log(log);
  outcome_ = program_.run(results_, written_);
  const std::vector<Buffer>& buffers = program_.plan().tape.buffers;
  for (BufferId b = 0; b < std::ssize(buffers); ++b) {
    if (!buffers[b].escapes) results_.release(b);
  }
  const std::span<const Input> inputs = real_.inputs();
  for (BufferId b : program_.changed_buffers()) {
    results_.bind(b, real_.storage(b), b < std::ssize(inputs) ? inputs[b].base : 0);
  }
  return outcome_;
}

void DryRun::copy_written_buffers() {
  for (BufferId b : program_.changed_buffers()) {
    const Buffer& buffer = program_.plan().tape.buffers[b];
    const auto [memory, offset] = allocate_like(buffer.device, real_.address(b), buffer.bytes);
    const c10::Storage copy = borrow(buffer.device, address_of(*memory.unsafeGetStorageImpl()) + offset, buffer.bytes);
    memory_.insert(memory_.end(), {memory, copy});
    if (buffer.kind == Buffer::Kind::Input) {
      inputs_[b].storage = copy;
      inputs_[b].base = 0;
    } else {
      sources_[b].state = copy.getWeakStorageImpl();
    }
  }
}

Frame DryRun::new_frame() {
  Frame frame(program_.plan().tape, sources_, inputs_, &generators_);
  for (BufferId b : program_.changed_buffers()) {
    frame.bytes(b).view(at::kByte).copy_(real_.bytes(b).view(at::kByte));
  }
  generators_.rewind();
  return frame;
}

bool DryRun::matches_real_state() {
  Frame copies(program_.plan().tape, sources_, inputs_);
  const auto matches = [&](BufferId b) {
    const at::Tensor ours = copies.bytes(b);
    const at::Tensor real = real_.bytes(b);
    return ours.dtype() == real.dtype() ? same_bits(ours, real) : same_bits(ours.view(at::kByte), real.view(at::kByte));
  };
  return std::ranges::all_of(program_.changed_buffers(), matches) && generators_.match_shared();
}

void DryRun::move_results_to_host() {
  for (BufferId b : program_.changed_buffers()) results_.release(b);
  host_results_ = results_on_host(program_, results_, written_);
  results_ = program_.frame({});
}

bool DryRun::is_repeated_by(Way run) {
  Frame frame = new_frame();
  return run(frame).done() && std::ranges::equal(host_results_, results_on_host(program_, frame, written_), same_bits);
}

bool DryRun::is_matched_by(const Program& other,
                           c10::function_ref<bool(const at::Tensor&, const at::Tensor&)> matches) {
  DryRun theirs(other, real_.inputs());
  Frame& frame = theirs.results_;
  return theirs.outcome_.done() && other.run(frame).done() &&
         std::ranges::equal(host_results_, results_on_host(other, frame, written_), matches);
}

double DryRun::time(Way run) {
  double best = std::numeric_limits<double>::infinity();
  const Stopwatch total;
  for (int i = 0; i < kMaxTimedRuns && (i == 0 || total.microseconds() < kTimingBudget); ++i) {
    Frame frame = new_frame();
    program_.wait();
    const Stopwatch watch;
    run(frame);
    program_.wait();
    best = std::min(best, watch.microseconds());
  }
  return best;
}

}  // namespace respool
