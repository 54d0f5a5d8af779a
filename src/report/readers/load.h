#pragma once

#include "report/model/select.h"

namespace respool::report {

// Reads files of any known kind, which is told from their contents. Several CSV files are the hosts of one run; other
// files are a section each. Throws Error.
Report load(const std::vector<std::string>& paths, const Selection& selection);

}  // namespace respool::report
