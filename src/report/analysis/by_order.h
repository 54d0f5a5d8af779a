#pragma once

#include "report/model/trace.h"

namespace respool::report {

// Gives each replayed op the module of the eager op in its place, on each device and in each of any number of replays,
// for as long as their names and shapes agree. Where they part it adds a warning, and the rest has no module.
void attribute_by_order(const Section& eager, Section& replay, Report& report);

}  // namespace respool::report
