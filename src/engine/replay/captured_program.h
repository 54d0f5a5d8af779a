#pragma once

#include "engine/replay/capture_streams.h"
#include "engine/replay/program.h"

namespace respool {

// A step that a CUDA graph turned out not to take.
struct Uncapturable {
  size_t step;
  std::string error;
};

// A program as CUDA graphs, with its host steps between them. The caller holds the mutex of the device's streams.
class CapturedProgram {
 public:
  // Captures the program, and runs nothing. The graphs serve frames on the state of `memory`. An input is read at its
  // present address if `in_place` says so, and is copied in and out otherwise. `plan` is the program's, with any
  // further steps marked for the host, such as those whose weights are streamed. Throws Uncapturable.
  CapturedProgram(const Program& program, const Plan& plan, const Schedule& schedule, const Frame& memory,
                  const std::vector<bool>& in_place, MemoryPools& pools);

  // True if the inputs that are read in place, and the weights under a budget, are where they were.
  bool accepts(std::span<const Input> inputs) const;

  bool has_host_steps() const { return segments_.size() != 1 || !segments_[0].graph; }

  // Leaves the outputs in the frame, in memory of their own.
  Outcome run(Frame& frame) const;

 private:
  struct Segment {
    size_t step;                       // the segment's first
    std::optional<cuda::Graph> graph;  // without one, the segment is a host step
    Schedule slots;                    // of the graph's steps
    StateBackup backup;                // that the graph fills, if a host step follows and could fail
  };

  void capture(const Plan& plan, const Schedule& schedule, Frame& frame);
  cuda::Graph capture_steps(const Schedule& schedule, size_t begin, size_t end, Frame& frame, StateBackup* backup);
  void bind_resident_weights(const Plan& plan, Frame& frame);
  void note_address(BufferId buffer, Frame& frame);
  bool run_segments(Frame& frame, StateBackup& backup, Progress& progress) const;

  const Program& program_;
  Device device_;
  CaptureStreams& streams_;
  std::shared_ptr<MemoryPool> pool_;
  std::vector<Segment> segments_;
  std::vector<char*> addresses_;  // by buffer: where in the pool the host needs to find it
  std::vector<bool> leads_;       // by step
  std::vector<std::pair<BufferId, char*>> in_place_;
  std::vector<std::pair<BufferId, char*>> resident_;  // the weights under a budget that the graphs read
  std::vector<BufferId> copied_in_;
  std::vector<BufferId> copied_out_;
  std::shared_ptr<cuda::Module> copy_kernel_;  // may be null
};

}  // namespace respool
