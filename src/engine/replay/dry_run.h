#pragma once

#include <vector>

#include "engine/aten/private_generators.h"
#include "engine/replay/program.h"

namespace respool {

// A run of a program's steps on private copies of the buffers that it writes and of its generators. No other thread
// can tell that it happened.
class DryRun {
 public:
  using Way = c10::function_ref<Outcome(Frame&)>;

  // Makes the copies.
  DryRun(const Program& program, std::span<const Input> inputs);
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;

  // Once. Its collectives take their results from the log, if there is one.
  const Outcome& run(CollectiveLog* log = nullptr);

  // Holds the outputs, and no scratch. An output that views an input or state is on the real one.
  Frame& results() { return results_; }

  // True if the real buffers and generators are now as the run left their copies.
  bool matches_real_state();

  // Moves the outputs to the host. Afterwards only the methods below may be used.
  void move_results_to_host();

  // A frame on the copies, which are set back to the real state.
  Frame new_frame();

  // Runs again in another way. Needs the results on the host. True if it gives and writes the same bits.
  bool is_repeated_by(Way run);

  // Likewise for another program of the same recording, and with another test of each expected and actual tensor.
  bool is_matched_by(const Program& other, c10::function_ref<bool(const at::Tensor&, const at::Tensor&)> matches);

  // The shortest time of a few more runs, each with a synchronisation, in microseconds.
  double time(Way run);

 private:
  void copy_written_buffers();

  const Program& program_;
  Frame real_;
  std::vector<c10::Storage> memory_;  // of the copies
  std::vector<Input> inputs_;
  std::vector<ExternalBuffer> sources_;
  PrivateGenerators generators_;
  Frame results_;
  StateBackup written_;
  Outcome outcome_;
  std::vector<at::Tensor> host_results_;  // the new outputs, and then the written parts
};

}  // namespace respool
