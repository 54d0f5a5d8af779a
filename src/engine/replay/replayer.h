#pragma once

#include <atomic>
#include <memory>

#include "engine/replay/memory_pools.h"
#include "engine/replay/program.h"

namespace respool {

class DryRun;
class CapturedProgram;
class DeviceBudget;

// Runs a program in the fastest way that was found to give its bits: step by step, or as CUDA graphs on one stream
// or several. Call it without the GIL.
class Replayer {
 public:
  // When a program on CUDA gets its graphs.
  enum class Pace : uint8_t {
    AtOnce,
    WhenRepaid,  // soon if the device waits for the host, and otherwise after many runs
    Untimed,     // likewise, for one of a model's many sizes: a graph without effects is checked, not timed
  };

  Replayer(Program program, std::span<const Input> inputs, std::shared_ptr<MemoryPools> pools,
           std::shared_ptr<DeviceBudget> device_budget, Pace pace);
  ~Replayer();

  // One of the runs on CUDA also captures, checks and times the graphs.
  Outcome run(Frame& frame);

  // Runs the program if one graph that is already captured takes all of it. False if nothing came of that.
  bool launch_whole(Frame& frame);

  // Under a budget, frees what a dry run takes. False if the budget does not have that much.
  bool make_room_for_dry_run() const;

  const Program& program() const { return program_; }
  bool uses_graph() const { return uses_graph_; }
  // How long a run takes until the device is done, in microseconds. 0 on the CPU and before the first run.
  double device_time() const { return device_time_; }
  // Why a CUDA graph failed, or nothing.
  std::string graph_problem() const { return is_tuned_ ? graph_problem_ : ""; }

  // True if the caller is itself capturing a graph, which a replay must stay out of.
  static bool caller_is_capturing(Device device);

 private:
  Outcome run_untuned(Frame& frame);
  void capture_untimed(Frame& done);
  Outcome tune(const Frame& real);
  double choose_graph(const Frame& real, DryRun& reference, double time_of_steps);
  std::vector<bool> inputs_to_read_in_place(std::span<const Input> inputs) const;
  std::unique_ptr<CapturedProgram> capture(bool parallel, const Frame& memory, const std::vector<bool>& in_place);
  std::unique_ptr<CapturedProgram> checked_graph(bool parallel, const Frame& real, DryRun& reference);
  void keep(std::unique_ptr<CapturedProgram> checked, const Frame& real);
  Plan plan_to_capture() const;
  bool budget_allows_graph();
  void recapture(const Frame& real);
  void note_addresses(std::span<const Input> inputs);

  std::shared_ptr<DeviceBudget> device_budget_;  // null without a budget
  Program program_;
  std::shared_ptr<MemoryPools> pools_;
  Pace pace_;
  std::atomic<int64_t> runs_before_tuning_;
  int64_t room_to_undo_ = 0;  // under a budget: the bytes of a run that saves state, which eager calls did not show
  std::atomic<bool> is_tuned_ = false;
  std::atomic<bool> uses_graph_ = false;
  std::atomic<double> device_time_ = 0;
  std::string graph_problem_;

  // The members below are guarded by the mutex of the device's streams.
  std::unique_ptr<CapturedProgram> graph_;
  std::shared_ptr<void> claim_;            // on the budget, for the graph's pool
  std::vector<std::string> uncapturable_;  // ops
  bool has_tried_operators_ = false;
  bool parallel_ = false;
  std::vector<char*> last_addresses_;  // of the inputs
  int64_t graph_runs_ = 0;             // since the capture
  int64_t misses_ = 0;                 // runs in a row whose inputs were not where the graph reads them
  int64_t patience_ = 2;               // misses before capturing again
};

}  // namespace respool
