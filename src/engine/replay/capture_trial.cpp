#include "engine/replay/capture_trial.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <set>

#include "base/add_once.h"
#include "engine/aten/tensors.h"
#include "engine/replay/allocator_capture.h"
#include "engine/replay/capture_streams.h"
#include "engine/replay/dry_run.h"

namespace respool {
namespace {

size_t kind_of_call(Op op) {
  for (View& view : op.args) view.buffer = 0;
  return hash_of(op);
}

at::Tensor single_bytes(Frame& frame, BufferId buffer) { return frame.bytes(buffer).view(at::kByte); }

void drain() { TORCH_CHECK(cuda::try_to_drain(), "another thread is capturing"); }

// One op as a graph, on copies of its arguments.
class LoneGraph {
 public:
  LoneGraph(const Op& op, Frame& real, Device device, MemoryPools& pools)
      : op_(op), device_(device), own_(real.blank()) {
    for (const View& view : op.args) add_once(arguments_, view.buffer);
    for (BufferId b : arguments_) {
      const auto [memory, offset] = allocate_like(device, real.address(b), real.tape().buffers[b].bytes);
      own_.bind(b, memory, offset);
      single_bytes(own_, b).zero_();
      values_.push_back(single_bytes(real, b).clone());
    }
    const CaptureStreams& streams = CaptureStreams::of(device);
    streams.pin_workspaces(1, pools);
    drain();  // a stray kernel must meet neither the zeros on their way nor another graph in the pool
    pool_ = pools.scratch(device.index);
    with_pool(*pool_, [&] {
      const c10::StreamGuard guard(streams.stream(0));
      const AllocatorCapture known_to_allocator(device);
      cuda::Capture capture(streams.native(0));
      TORCH_CHECK(run_op(op, own_), "it gives another layout while it is captured");
      graph_ = capture.finish();
    });
    drain();
  }

  // `real` has run the op since.
  bool repeats(Frame& real) {
    for (size_t i = 0; i < arguments_.size(); ++i) single_bytes(own_, arguments_[i]).copy_(values_[i]);
    for (const View& view : op_.results) {
      if (view.buffer >= 0) single_bytes(own_, view.buffer).fill_(0xff);
    }
    CaptureStreams& streams = CaptureStreams::of(device_);
    cuda::Stream stream = current_stream(device_);
    streams.begin_turn(stream);
    graph_.launch(stream);
    streams.end_turn(stream);
    const auto agrees = [&](const View& view) {
      return view.buffer < 0 || same_bits(own_.tensor(view), real.tensor(view));
    };
    return std::ranges::all_of(op_.results, agrees) &&
           std::ranges::all_of(op_.written, [&](int arg) { return agrees(op_.args[arg]); });
  }

 private:
  const Op& op_;
  Device device_;
  std::shared_ptr<MemoryPool> pool_;
  Frame own_;
  std::vector<BufferId> arguments_;
  std::vector<at::Tensor> values_;  // that they had before the op
  cuda::Graph graph_;
};

}  // namespace

std::vector<std::string> uncapturable_operators(const Program& program, std::span<const Input> inputs,
                                                MemoryPools& pools) {
  const Plan& plan = program.plan();
  const auto is_foreign = [&](const Step& step) {
    return !step.kernel && !step.on_host && plan.tape.ops[step.op].traits.foreign;
  };
  if (std::ranges::none_of(plan.steps, is_foreign)) return {};
  DryRun copies(program, inputs);
  Frame frame = copies.new_frame();
  const ReplayScope scope;
  StateBackup unused;
  std::set<size_t> tried;
  std::vector<std::string> failed;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    for (BufferId buffer : plan.serial[i].releases) frame.release(buffer);
    const Op& op = plan.tape.ops[plan.steps[i].op];
    const bool is_new =
        is_foreign(plan.steps[i]) && std::ranges::count(failed, op.name) == 0 && tried.insert(kind_of_call(op)).second;
    std::optional<LoneGraph> graph;
    try {
      if (is_new) graph.emplace(op, frame, program.accelerators()[0], pools);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as when it waits for the device
    }
    TORCH_CHECK(program.run_step(i, frame, &unused), op.name, " gave another result than when it was recorded");
    // The second launch shows whether the first only found its scratch as a stray kernel had left it.
    if (is_new && !(graph && graph->repeats(frame) && graph->repeats(frame))) failed.push_back(op.name);
  }
  return failed;
}

}  // namespace respool
