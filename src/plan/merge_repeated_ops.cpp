#include <algorithm>
#include <map>
#include <numeric>

#include "plan/passes.h"

namespace respool {
namespace {

// Keeping a result until it is wanted again costs memory, so a large one is computed again.
constexpr int64_t kLargestKept = 1 << 20;

bool same_results(const Op& a, const Op& b) {
  return std::equal(a.results.begin(), a.results.end(), b.results.begin(), b.results.end(), [](View x, const View& y) {
    if (x.buffer >= 0 && y.buffer >= 0) x.buffer = y.buffer;
    return x == y;
  });
}

}  // namespace

void merge_repeated_ops(Tape& tape) {
  std::vector<bool> changed(tape.buffers.size());
  for (const Op& op : tape.ops) {
    for (int arg : op.written) changed[op.args[arg].buffer] = true;
  }
  const auto shareable = [&](BufferId b) {
    return !changed[b] && !tape.buffers[b].escapes && tape.buffers[b].bytes <= kLargestKept;
  };

  std::vector<BufferId> stands_for(tape.buffers.size());
  std::iota(stands_for.begin(), stands_for.end(), 0);
  std::vector<int> version(tape.buffers.size());
  std::multimap<std::pair<std::string, std::vector<int>>, size_t>
      seen;  // by name, and buffers read with their versions
  std::vector<Op> kept;
  for (Op& op : tape.ops) {
    std::vector<int> inputs;
    for (View& arg : op.args) {
      arg.buffer = stands_for[arg.buffer];
      inputs.insert(inputs.end(), {arg.buffer, version[arg.buffer]});
    }
    for (int arg : op.written) ++version[op.args[arg].buffer];

    const std::vector<BufferId> writes = op.writes();
    if (op.written.empty() && !op.traits.random && std::all_of(writes.begin(), writes.end(), shareable)) {
      const auto [begin, end] = seen.equal_range({op.name, inputs});
      const auto twin = std::find_if(begin, end, [&](const auto& entry) {
        const Op& earlier = kept[entry.second];
        return earlier.args == op.args && same_results(earlier, op) && earlier.call->same_as(*op.call);
      });
      if (twin != end) {
        const std::vector<BufferId> originals = kept[twin->second].writes();
        for (size_t i = 0; i < writes.size(); ++i) stands_for[writes[i]] = originals[i];
        continue;
      }
      seen.emplace(std::pair(op.name, inputs), kept.size());
    }
    kept.push_back(std::move(op));
  }
  tape.ops = std::move(kept);
}

}  // namespace respool
