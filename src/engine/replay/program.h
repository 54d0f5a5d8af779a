#pragma once

#include <c10/util/FunctionRef.h>

#include <future>

#include "engine/aten/autocast.h"
#include "engine/aten/errors.h"
#include "engine/launch/launch.h"
#include "engine/launch/signal_poll.h"
#include "engine/lower/failed_trial.h"
#include "plan/listing.h"
#include "plan/plan.h"

namespace respool {

// What every run of ops needs around it. Their warnings are dropped: eager gave them when they were recorded.
class ReplayScope {
  class Silence final : public c10::WarningHandler {
    void process(const c10::Warning&) override {}
  };
  Silence silence_;
  c10::WarningUtils::WarningHandlerGuard warnings_{&silence_};
  AutocastCache no_autocast_cache_{false};
};

// How a run ended. Unless it is Done, it has left no trace, and Python can take the call.
struct Outcome {
  enum class Kind : uint8_t { Done, Diverged, Failed };
  Kind kind = Kind::Done;
  Site site;
  std::string error;

  bool done() const { return kind == Kind::Done; }
};

// How far a run has come.
struct Progress {
  SignalPoll poll_signals;
  size_t step = 0;
  bool is_final = false;  // the run has written what it did not back up, or has communicated
};

// A recording, planned and compiled. It does not change, so any number of threads may run it.
class Program {
 public:
  // With a reason `not_to_fuse`, it has only ATen's kernels.
  Program(Recording recording, PlanOptions options, std::string not_to_fuse = "");

  // For a program that was made in the background: computes its constants, on the stream that will use them.
  void run_prologue();

  Frame frame(std::span<const Input> inputs) const { return {plan_.tape, recording_.sources, inputs}; }

  // Gives a frame the inputs that come from autocast's cache, which it needs before a run.
  Outcome add_cached_casts(Frame& frame) const;

  // Runs the steps one by one on the current stream.
  Outcome run(Frame& frame) const;
  Outcome run(Frame& frame, StateBackup& backup) const;

  // Runs `body`, which returns false if the step that it is on diverged. A divergence, an error or an interrupt is
  // undone, so that the model's own handlers can get the error when Python takes the call.
  Outcome run_with_rollback(Frame& frame, StateBackup& backup, c10::function_ref<bool(Progress&)> body) const;

  // Comes before a step, or a graph that starts with it. False if a signal's handler has undone the run.
  bool arrive_at(size_t step, const Frame& frame, Progress& progress) const;

  // Saves what the step changes, if there is a backup, and runs it. It brings the step's paged weights to the device,
  // except for those that the frame has bound. See `find_leading_steps` for `leads`.
  bool run_step(size_t step, Frame& frame, StateBackup* backup, bool leads = false) const;

  // The weights under a budget that a step reads.
  const std::vector<BufferId>& paged_weights(size_t step) const { return paged_[step]; }

  // The outputs that a run on this frame has allocated.
  std::vector<at::Tensor> new_outputs(Frame& frame) const;

  // Synchronises the current stream of each of the program's devices.
  void wait() const;

  // True if two of the program's storages share memory, as those from NumPy or DLPack can, and it writes to any.
  bool has_hidden_aliases(std::span<const Input> inputs) const;

  // Lists the tape, the plan after each pass, and the kernels. This runs the planner again.
  std::vector<ListedFile> list(const std::function<std::string(Site)>& where) const;

  const Recording& recording() const { return recording_; }
  const Plan& plan() const { return plan_; }
  const std::vector<View>& outputs() const { return recording_.outputs; }
  const std::vector<ExternalBuffer>& sources() const { return recording_.sources; }
  const std::vector<BufferId>& changed_buffers() const { return changed_; }
  const std::vector<at::Generator>& generators() const { return recording_.generators; }
  // What a run by steps saves, so that it can be undone.
  int64_t backup_bytes() const;
  // About what it holds on the host and on its devices.
  int64_t bytes_held() const;
  const std::vector<ReadyKernel>& kernels() const { return kernels_; }
  bool has_collectives() const { return first_collective_ < plan_.steps.size(); }
  // A run leaves a trace: it writes to an input or to state, draws numbers or communicates.
  bool has_effects() const { return !changed_.empty() || !generators().empty() || has_collectives(); }
  bool has_cached_casts() const { return !recording_.casts.empty(); }
  // The devices other than the CPU that the program uses.
  const std::vector<Device>& accelerators() const { return accelerators_; }
  // Why the program has no fused kernels although it should, or nothing.
  const std::string& fusion_problem() const { return fusion_problem_; }
  const FailedTrials& failed_trials() const { return failed_trials_; }

 private:
  PlanOptions with_fusion(std::future<void>& ahead, FailedTrials& failed) const;
  void compile();
  void find_effects();
  void find_waiting_steps();
  void find_paged_weights();
  bool launch_step(size_t step, Frame& frame, StateBackup* backup, bool leads) const;

  Recording recording_;  // its tape is kept only to plan it again
  PlanOptions options_;
  Plan plan_;
  std::vector<ReadyKernel> kernels_;
  std::vector<int> kernel_of_;                // by step
  std::vector<std::vector<BufferId>> paged_;  // by step
  std::vector<Device> accelerators_;
  std::vector<BufferId> changed_;                  // inputs and state that the program writes
  std::vector<std::vector<WrittenPart>> written_;  // by step
  size_t saving_steps_ = 0;                        // the leading steps, in or after which a run can fail
  size_t first_collective_ = 0;                    // the count of the steps if there is none
  bool has_matmuls_ = false;                       // of its own
  std::vector<size_t> waiting_steps_;              // the first kernel on each device, which is not launched early
  bool convolves_as_matmuls_ = true;
  std::string fusion_problem_;
  FailedTrials failed_trials_;
};

}  // namespace respool
