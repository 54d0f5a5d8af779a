#pragma once

#include <optional>

#include "report/model/trace.h"

namespace respool::report {

// Which part of a file is reported.
struct Selection {
  std::string start_signpost;  // after the first of this name
  std::string end_signpost;    // before the first of this name; the second, if it is also the start
  bool ignore_signposts = false;
  bool tracing_mode = false;  // keep a CSV's rows in the order of the file
  bool merge_devices = true;
  bool host_ops = true;
  int32_t first_id = 0;
  int32_t last_id = INT32_MAX;
  int depth = Scopes::kDeepest;

  bool has_window() const { return !ignore_signposts && !(start_signpost.empty() && end_signpost.empty()); }
};

// Throws an Error, which lists the signposts, if the section lacks one.
void cut_to_window(Section& section, const Selection& selection);

// Applies the ids, and leaves out host ops if they are not wanted.
void filter_events(Section& section, const Selection& selection);

// The events between each signpost `name` and the next `name`_end, with a call for each pair. Nothing if there is none.
std::optional<Section> passes_named(const Section& section, std::string_view name);

// Gives the events of deeper scopes to their ancestors at `depth`.
void limit_depth(Report& report, int depth);

}  // namespace respool::report
