#pragma once

#include "frontend/region/region.h"

// What a region tells `explain`.
namespace respool {

py::dict describe_region(const Region& region);

// `first_line` is that of the region's code.
py::dict describe_fallback(const FallbackReason& cause, Site first_line);

// For each plan, pairs of a file's name and its text.
py::list list_plans_of(const Region& region);

}  // namespace respool
