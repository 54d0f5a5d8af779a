#pragma once

#include "report/model/trace.h"

namespace respool::report {

// Sets each event's gap from the starts: the time before it in which its device ran no kernel. The gap is a stall up
// to the end of an upload, if the kernel starts right after that.
void find_gaps(Section& section);

}  // namespace respool::report
