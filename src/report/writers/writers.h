#pragma once

#include "report/model/summary.h"

namespace respool::report {

// How the tables for people are laid out. It changes no total.
struct Layout {
  double min_percentage = 0.5;  // of a section's device time; smaller rows are folded into one
  Grouping grouping = Grouping::Op;
  bool signposts = false;  // list them
  bool is_full = false;    // in a terminal, a profile gets all tables and not only what fits on a screen
};

std::string write_text(const Report& report, const Layout& layout, bool markdown);
std::string write_json(const Report& report, bool with_events = true);
// A row for each event.
std::string write_csv(const Report& report, const Layout& layout);
// The trace event format, which Perfetto opens.
std::string write_perfetto(const Report& report);
std::string write_html(const Report& report);

}  // namespace respool::report
