#pragma once

#include <c10/util/FunctionRef.h>

#include "engine/autocast.h"
#include "engine/checkpoint.h"
#include "engine/launch.h"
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
  NoAutocastCache no_autocast_cache_;
};

// How a run ended. Unless it is Done, it has left no trace, and Python can take the call.
struct Outcome {
  enum class Kind : uint8_t { Done, Diverged, Failed };
  Kind kind = Kind::Done;
  Site site;
  std::string error;

  bool done() const { return kind == Kind::Done; }
};

// A recording, planned and compiled. It does not change, so any number of threads may run it.
class Program {
 public:
  // With a reason `not_to_fuse`, it has only ATen's kernels.
  Program(Recording recording, PlanOptions options, std::string not_to_fuse = "");

  Frame frame(std::span<const Input> inputs) const { return {plan_.tape, recording_.sources, inputs}; }

  // Runs the steps one by one on the current stream.
  Outcome run(Frame& frame) const;

  // Runs `body`, which keeps its argument at the step that it is on and returns false if that step diverged.
  // A divergence or an error is undone. An error that comes after a write that was not saved is thrown on.
  Outcome guard(Frame& frame, c10::function_ref<bool(size_t&)> body) const;

  // It brings the step's paged weights to the device, except for those that the frame has bound.
  bool run_step(size_t step, Frame& frame) const;

  // The weights under a budget that a step reads.
  const std::vector<BufferId>& paged_weights(size_t step) const { return paged_[step]; }

  // Until its devices have done all that this thread's streams hold.
  void wait() const;

  // True if two of its storages share memory, as those from NumPy or DLPack can, and it writes to any.
  bool has_hidden_aliases(std::span<const Input> inputs) const;

  // Saves all the state that a run changes.
  Checkpoint checkpoint(Frame& frame) const { return {frame, changed_, recording_.generators}; }

  // Its tape, what each pass makes of that, and its kernels. It plans again.
  std::vector<ListedFile> list(const std::function<std::string(Site)>& where) const;

  const Plan& plan() const { return plan_; }
  const std::vector<View>& outputs() const { return recording_.outputs; }
  const std::vector<Source>& sources() const { return recording_.sources; }
  const std::vector<BufferId>& changed_buffers() const { return changed_; }
  // The leading steps whose errors are undone, so that Python can take the call.
  size_t undoable_steps() const { return undoable_steps_; }
  // The devices other than the CPU that it uses.
  const std::vector<Device>& accelerators() const { return accelerators_; }
  // Why it has no fused kernels although it should, or nothing.
  const std::string& fusion_problem() const { return fusion_problem_; }

 private:
  void compile();
  void run_prologue();
  void find_effects();
  void find_paged_weights();
  bool launch_step(size_t step, Frame& frame) const;

  Recording recording_;  // its tape is kept only for `list`
  PlanOptions options_;
  Plan plan_;
  std::vector<ReadyKernel> kernels_;
  std::vector<int> kernel_of_;                // by step
  std::vector<std::vector<BufferId>> paged_;  // by step
  std::vector<Device> accelerators_;
  std::vector<BufferId> changed_;        // inputs and state that it writes
  std::vector<BufferId> changed_early_;  // those that it writes before its last host read
  size_t undoable_steps_ = 0;            // the leading steps that write no others
  std::string fusion_problem_;
};

// The first line of an error's message.
std::string summary_of(const std::exception& error);

}  // namespace respool
