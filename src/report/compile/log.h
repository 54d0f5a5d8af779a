#pragma once

#include "report/compile/model.h"

namespace respool::report {

// Reads logs that TORCH_TRACE or respool.inspect_compile wrote. Records are joined by process and compile id, so their
// order among other compiles does not matter. Throws Error.
Compiles read_compile_logs(const std::vector<std::string>& paths);

}  // namespace respool::report
