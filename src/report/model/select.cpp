#include "report/model/select.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/add_once.h"
#include "report/io/error.h"

namespace respool::report {
namespace {

[[noreturn]] void fail_without_signpost(const Section& section, std::string_view name, std::string_view where) {
  constexpr size_t kMaxListed = 30;
  std::vector<std::string> known;
  for (const Event& event : section.events) {
    if (event.kind == Event::Kind::Signpost && known.size() < kMaxListed)
      add_once(known, fmt::format("\"{}\"", *event.name));
  }
  throw Error(fmt::format("there is no signpost \"{}\"{}. {}{}", name, where,
                          known.empty() ? "There are no signposts" : "The signposts include ", fmt::join(known, ", ")));
}

// The gap before the first op lies outside of what was selected.
void drop_first_gaps(std::vector<Event>::iterator begin, std::vector<Event>::iterator end) {
  std::unordered_set<int32_t> seen;
  for (; begin != end; ++begin) {
    if (begin->kind == Event::Kind::Device && seen.insert(begin->device).second) begin->gap = begin->stall = 0;
  }
}

}  // namespace

void cut_to_window(Section& section, const Selection& selection) {
  if (!selection.has_window()) return;
  std::vector<Event>& events = section.events;
  const auto find = [&](auto from, const std::string& name, std::string_view where) {
    const auto found = std::find_if(from, events.end(), [&](const Event& event) {
      return event.kind == Event::Kind::Signpost && *event.name == name;
    });
    if (found == events.end()) fail_without_signpost(section, name, where);
    return found;
  };
  const bool has_start = !selection.start_signpost.empty();
  const auto begin = has_start ? find(events.begin(), selection.start_signpost, "") + 1 : events.begin();
  const auto end = selection.end_signpost.empty()
                       ? events.end()
                       : find(begin, selection.end_signpost, has_start ? " after the start" : "");
  events = std::vector(begin, end);
  section.elapsed = section.profiled = 0;
}

void filter_events(Section& section, const Selection& selection) {
  const size_t removed = std::erase_if(section.events, [&](const Event& event) {
    return event.id < selection.first_id || event.id > selection.last_id ||
           (event.kind == Event::Kind::Host && !selection.host_ops);
  });
  if (removed > 0) section.elapsed = section.profiled = 0;
  drop_first_gaps(section.events.begin(), section.events.end());
}

std::optional<Section> passes_named(const Section& section, std::string_view name) {
  const std::string end = fmt::format("{}_end", name);
  Section passes{.name = std::string(name), .calls = 0};
  std::vector<Event> pass;
  bool inside = false;
  for (const Event& event : section.events) {
    const bool is_signpost = event.kind == Event::Kind::Signpost;
    if (is_signpost && *event.name == name) {
      inside = true;
      pass.clear();
    } else if (inside && is_signpost && *event.name == end) {
      inside = false;
      ++passes.calls;
      drop_first_gaps(pass.begin(), pass.end());
      passes.events.insert(passes.events.end(), pass.begin(), pass.end());
    } else if (inside) {
      pass.push_back(event);
    }
  }
  return passes.calls > 0 ? std::optional(std::move(passes)) : std::nullopt;
}

void limit_depth(Report& report, int depth) {
  if (depth >= Scopes::kDeepest) return;
  for (std::vector<ScopeId>& sharers : report.sharers) {
    std::vector<ScopeId> kept;
    for (const ScopeId scope : sharers) add_once(kept, report.scopes.ancestor_at(scope, depth));
    sharers = std::move(kept);
  }
  for (Section& section : report.sections) {
    for (Event& event : section.events) {
      event.scope = report.scopes.ancestor_at(event.scope, depth);
      if (event.sharers >= 0 && report.sharers[event.sharers].size() < 2) event.sharers = -1;
    }
  }
}

}  // namespace respool::report
