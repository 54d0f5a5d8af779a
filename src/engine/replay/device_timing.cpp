#include "engine/replay/device_timing.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <limits>

#include "base/stopwatch.h"
#include "cuda/kernel_cache.h"
#include "engine/aten/tensors.h"
#include "engine/replay/capture_streams.h"

namespace respool {
namespace {

constexpr int kRounds = 3;
constexpr int kRunsOfRound = 6;

// Holds a stream up, so that the host can fill its queue.
std::shared_ptr<cuda::Module> delay_kernel(Device device) {
  return cuda::load_kernels(
      {c10::str("extern \"C\" __global__ void ", cuda::kEntryPoint, R"((unsigned long long nanoseconds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  while (now - start < nanoseconds);
})")},
      device.index)[0];
}

}  // namespace

std::vector<double> time_on_device(Device device, std::span<const std::function<void()>> ways) {
  constexpr double kLongestDelay = 2000;
  const std::shared_ptr<cuda::Module> delay = delay_kernel(device);
  cuda::Stream stream = current_stream(device);
  CaptureStreams& graphs = CaptureStreams::of(device);
  std::vector<double> best(ways.size(), std::numeric_limits<double>::infinity());
  std::vector<double> on_host(ways.size(), kLongestDelay);
  cuda::Event start(true);
  cuda::Event end(true);
  for (int round = 0; round < kRounds; ++round) {
    for (size_t way = 0; way < ways.size(); ++way) {
      {
        const std::lock_guard lock(graphs.mutex);
        graphs.begin_turn(stream);
        auto nanoseconds = static_cast<uint64_t>(round == 0 ? 0 : 1.5e3 * on_host[way]);
        void* parameter = &nanoseconds;
        cuda::launch(*delay, 1, 1, 0, stream, &parameter, false);
        const Stopwatch watch;
        start.record(stream);
        for (int run = 0; run < kRunsOfRound; ++run) ways[way]();
        end.record(stream);
        on_host[way] = std::min(on_host[way], watch.microseconds());
        graphs.end_turn(stream);
      }
      end.synchronize();
      best[way] = std::min(best[way], end.microseconds_since(start) / kRunsOfRound);
    }
  }
  return best;
}

}  // namespace respool
