#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "base/hash.h"
#include "plan/passes.h"

namespace respool {
namespace {

// Keeping a result until it is wanted again costs memory, so a large one is computed again unless that is soon, as when
// sibling layers quantise one activation.
constexpr int64_t kLargestKept = 1 << 20;
constexpr int kSoon = 48;  // ops

bool same_results(const Op& a, const Op& b) {
  return std::equal(a.results.begin(), a.results.end(), b.results.begin(), b.results.end(), [](View x, const View& y) {
    if (x.buffer >= 0 && y.buffer >= 0) x.buffer = y.buffer;
    return x == y;
  });
}

}  // namespace

void merge_repeated_ops(Tape& tape, bool saves_memory) {
  std::vector<bool> changed(tape.buffers.size());
  for (const Op& op : tape.ops) {
    for (int arg : op.written) changed[op.args[arg].buffer] = true;
  }
  const auto is_small = [&](BufferId b) { return tape.buffers[b].bytes <= kLargestKept; };
  const auto shareable = [&](BufferId b) {
    return !changed[b] && !tape.buffers[b].escapes && (!saves_memory || is_small(b));
  };

  std::vector<BufferId> stands_for(tape.buffers.size());
  std::iota(stands_for.begin(), stands_for.end(), 0);
  std::vector<int> last_write(tape.buffers.size(), -1);  // in place, by one of the kept ops
  std::unordered_multimap<size_t, int> seen;             // by a hash of the op and of the writes that it reads
  std::vector<Op> kept;
  for (Op& op : tape.ops) {
    const int index = static_cast<int>(kept.size());
    for (View& arg : op.args) arg.buffer = stands_for[arg.buffer];
    for (int arg : op.written) last_write[op.args[arg].buffer] = index;

    const std::vector<BufferId> writes = op.writes();
    if (op.written.empty() && !op.traits.random && !op.traits.collective &&
        std::all_of(writes.begin(), writes.end(), shareable)) {
      size_t hash = hash_of(op);
      for (const View& arg : op.args) mix(hash, last_write[arg.buffer]);
      const auto [begin, end] = seen.equal_range(hash);
      const auto repeated = std::find_if(begin, end, [&](const auto& entry) {
        const Op& earlier = kept[entry.second];
        return (index - entry.second <= kSoon || std::ranges::all_of(writes, is_small)) && earlier.name == op.name &&
               earlier.args == op.args && same_results(earlier, op) &&
               std::ranges::all_of(op.args, [&](const View& arg) { return last_write[arg.buffer] < entry.second; }) &&
               earlier.call->same_as(*op.call);
      });
      if (repeated != end) {
        const std::vector<BufferId> originals = kept[repeated->second].writes();
        for (size_t i = 0; i < writes.size(); ++i) stands_for[writes[i]] = originals[i];
        continue;
      }
      seen.emplace(hash, index);
    }
    kept.push_back(std::move(op));
  }
  tape.ops = std::move(kept);
}

}  // namespace respool
