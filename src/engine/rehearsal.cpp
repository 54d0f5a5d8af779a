#include "engine/rehearsal.h"

#include <algorithm>
#include <limits>

#include "engine/stopwatch.h"
#include "engine/tensors.h"

namespace respool {
namespace {

constexpr int kMostTimedRuns = 6;
constexpr double kTimingBudget = 20e3;  // microseconds

// Runs `body` and then restores, also if it throws.
template <typename Body>
auto undone(const Checkpoint& before, Body&& body) {
  try {
    auto result = body();
    before.restore();
    return result;
  } catch (...) {
    before.restore();
    throw;
  }
}

}  // namespace

Rehearsal::Rehearsal(const Program& program, std::span<const Input> inputs, c10::function_ref<Outcome(Frame&)> run)
    : program_(program), frame_(program.frame(inputs)), before_(program.checkpoint(frame_)) {
  frame_.poison();
  outcome_ = undone(before_, [&] {
    Outcome outcome = run(frame_);
    if (outcome.done()) after_ = program.checkpoint(frame_);
    return outcome;
  });
  const std::vector<Buffer>& buffers = program.plan().tape.buffers;
  for (BufferId b = 0; b < std::ssize(buffers); ++b) {
    if (!buffers[b].escapes) frame_.release(b);
  }
}

void Rehearsal::move_outputs_to_host() {
  for (const View& view : program_.outputs()) {
    // A view of an input or of state has been restored since. `left_current_state` covers those.
    if (frame_.tape().buffers[view.buffer].escapes) outputs_.emplace_back(&view, frame_.tensor(view).cpu());
  }
  frame_ = program_.frame(frame_.inputs());
}

bool Rehearsal::is_repeated_by(c10::function_ref<Outcome(Frame&)> run) {
  return undone(before_, [&] {
    Frame other = program_.frame(frame_.inputs());
    const auto agrees = [&](const auto& kept) { return same_bits(kept.second, other.tensor(*kept.first).cpu()); };
    return run(other).done() && left_current_state() && std::all_of(outputs_.begin(), outputs_.end(), agrees);
  });
}

double Rehearsal::time(c10::function_ref<Outcome(Frame&)> run) const {
  double best = std::numeric_limits<double>::infinity();
  const Stopwatch total;
  for (int i = 0; i < kMostTimedRuns && (i == 0 || total.microseconds() < kTimingBudget); ++i) {
    best = std::min(best, undone(before_, [&] {
                      Frame other = program_.frame(frame_.inputs());
                      program_.wait();
                      const Stopwatch watch;
                      run(other);
                      program_.wait();
                      return watch.microseconds();
                    }));
  }
  return best;
}

}  // namespace respool
