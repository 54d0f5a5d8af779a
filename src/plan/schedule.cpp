#include <algorithm>

#include "plan/clocks.h"
#include "plan/passes.h"

namespace respool {
namespace {

// A rough model, in microseconds. It only has to rank the streams: the schedule is timed before it is used.
constexpr double kLaunch = 2.5;
constexpr double kCrossing = 1.0;
constexpr double kBytesPerMicrosecond = 2e6;

// Streams do not share freed memory, and for anything larger torch's allocator would reserve 20 MB on each of them.
constexpr int64_t kLargestOnSideStream = 1 << 20;
// Except for copies of weights, which wait for nothing there, and so are all alive at once.
constexpr int64_t kWeightCopiesOnSideStreams = 32 << 20;

int64_t bytes_of(const Tape& tape, const std::vector<BufferId>& buffers) {
  int64_t bytes = 0;
  for (BufferId b : buffers) bytes += tape.buffers[b].bytes;
  return bytes;
}

bool copies_weights(const Tape& tape, const Step& step) {
  const std::vector<BufferId> reads = step.reads(tape);
  return reads.size() == 1 && tape.buffers[reads[0]].kind == Buffer::Kind::State;
}

// For each step, the earlier ones that it must follow, latest first.
std::vector<std::vector<int>> dependencies(const Tape& tape, const std::vector<Step>& steps) {
  std::vector<std::vector<int>> after(steps.size());
  std::vector<int> writer(tape.buffers.size(), -1);
  std::vector<std::vector<int>> readers(tape.buffers.size());
  for (int s = 0; s < std::ssize(steps); ++s) {
    for (BufferId b : steps[s].touches(tape)) {
      if (writer[b] >= 0) after[s].push_back(writer[b]);
    }
    for (BufferId b : steps[s].writes(tape)) {
      after[s].insert(after[s].end(), readers[b].begin(), readers[b].end());
      readers[b].clear();
      writer[b] = s;
    }
    for (BufferId b : steps[s].reads(tape)) readers[b].push_back(s);
    std::sort(after[s].rbegin(), after[s].rend());
  }
  return after;
}

}  // namespace

Schedule schedule(const Tape& tape, const std::vector<Step>& steps, int streams) {
  Schedule slots(steps.size());
  if (streams == 1) return slots;
  const auto after = dependencies(tape, steps);
  std::vector<double> finish(steps.size());
  std::vector<double> idle_from(streams);
  Clocks clocks(streams);
  int64_t room = kWeightCopiesOnSideStreams;
  for (int s = 0; s < std::ssize(steps); ++s) {
    if (steps[s].on_host) {
      clocks.barrier(s);
      finish[s] = *std::max_element(idle_from.begin(), idle_from.end());
      std::fill(idle_from.begin(), idle_from.end(), finish[s]);
      continue;
    }
    const int64_t written = bytes_of(tape, steps[s].writes(tape));
    const bool is_large = written > kLargestOnSideStream;
    const bool takes_room = is_large && written <= room && copies_weights(tape, steps[s]);
    if (takes_room) room -= written;
    const int choices = is_large && !takes_room ? 1 : streams;
    std::vector<double> start(idle_from.begin(), idle_from.begin() + choices);
    for (int stream = 0; stream < choices; ++stream) {
      for (int d : after[s])
        start[stream] = std::max(start[stream], finish[d] + (slots[d].stream == stream ? 0 : kCrossing));
    }
    const int stream = static_cast<int>(std::min_element(start.begin(), start.end()) - start.begin());
    slots[s].stream = stream;
    for (int d : after[s]) {
      if (clocks.has_passed(stream, d, slots[d].stream)) continue;
      slots[s].waits.push_back(d);
      clocks.wait(stream, d);
    }
    clocks.issue(stream, s);
    const auto bytes = static_cast<double>(bytes_of(tape, steps[s].touches(tape)));
    idle_from[stream] = finish[s] = start[stream] + kLaunch + bytes / kBytesPerMicrosecond;
  }
  return slots;
}

}  // namespace respool
