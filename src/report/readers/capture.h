#pragma once

#include "report/model/trace.h"

namespace respool::report {

// Makes the report of `respool.profile`. The JSON file at `path`, which python/respool/_profile/api.py writes, holds
// the engine's scopes and notes, and names a torch.profiler trace of the engine's marks for each section.
Report assemble(const std::string& path);

}  // namespace respool::report
