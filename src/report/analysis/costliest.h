#pragma once

#include "report/model/summary.h"

namespace respool::report {

// A module with those below it, or the same module of several layers.
struct CostlyModule {
  std::string name;  // below the row that it is in
  int depth;
  std::vector<double> times;  // by section
};

// The top of the module tree in at most `most_rows`, each row followed by those in it, and the costliest first. Layers
// that run the same ops are one row, unless one is slow. So is a module with the only one that it calls.
std::vector<CostlyModule> costliest_modules(const Report& report, const std::vector<Summary>& summaries,
                                            size_t most_rows);

}  // namespace respool::report
