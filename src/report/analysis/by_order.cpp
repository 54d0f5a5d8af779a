#include "report/analysis/by_order.h"

#include <fmt/format.h>

#include "report/io/text.h"

namespace respool::report {
namespace {

// A graph's kernels have no ops and no shapes, but they have grids.
bool is_same_op(const Event& a, const Event& b) {
  return a.kernel.empty() ? a.name == b.name && a.shapes == b.shapes : a.kernel == b.kernel && a.grid == b.grid;
}

std::string identity_of(const Event& event) {
  if (event.kernel.empty()) return fmt::format("{} {} (id {})", *event.name, *event.shapes, event.id);
  return fmt::format("{} [{}] (id {})", shortened(*event.kernel, 80), *event.grid, event.id);
}

}  // namespace

void attribute_by_order(const Section& eager, Section& replay, Report& report) {
  struct Cursor {
    std::vector<const Event*> originals;
    size_t next = 0;
    bool parted = false;
  };
  std::map<int32_t, Cursor> cursors;  // by device
  for (const Event& event : eager.events) {
    if (event.kind == Event::Kind::Device) cursors[event.device].originals.push_back(&event);
  }
  bool agree = true;
  for (Event& event : replay.events) {
    if (event.kind != Event::Kind::Device) continue;
    Cursor& cursor = cursors[event.device];
    const Event* original =
        cursor.originals.empty() ? nullptr : cursor.originals[cursor.next % cursor.originals.size()];
    if (!cursor.parted && !(original && is_same_op(*original, event))) {
      cursor.parted = true;
      if (agree) {
        report.warnings.push_back(
            fmt::format("The replay parts from eager at its op {}: it has {} where eager has {}. From there on its ops "
                        "are unattributed.",
                        cursor.next + 1, identity_of(event), original ? identity_of(*original) : "nothing"));
      }
      agree = false;
    }
    if (cursor.parted) {
      event.scope = kNoScope;
      continue;
    }
    std::tie(event.scope, event.name, event.shapes, event.where, event.flops, event.unknown_flops) = std::tie(
        original->scope, original->name, original->shapes, original->where, original->flops, original->unknown_flops);
    ++cursor.next;
  }
  if (!agree || cursors.empty()) return;
  const Cursor& first = cursors.begin()->second;
  const size_t length = std::max<size_t>(first.originals.size() / eager.calls, 1);
  if (first.next % length == 0) {
    replay.calls = std::max<int64_t>(static_cast<int64_t>(first.next / length), 1);
  } else {
    report.warnings.push_back(
        fmt::format("The last replay ends after {} of eager's {} ops.", first.next % length, length));
  }
}

}  // namespace respool::report
