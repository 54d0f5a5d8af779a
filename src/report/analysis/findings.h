#pragma once

#include "report/model/summary.h"

namespace respool::report {

struct Finding {
  std::string_view kind;
  std::string module;  // that it is about, if any
  std::string text;
};

// What stands out in a section.
std::vector<Finding> findings_of(const Report& report, const Summary& summary);

}  // namespace respool::report
