#pragma once

#include "report/model/trace.h"

namespace respool::report {

// A stretch of one stream's time in which all its events lie inside one scope.
struct ScopeSpan {
  ScopeId scope;
  int32_t device;
  int32_t stream;
  double start;
  double end;
};

// For every scope but the root. A span comes before those inside it.
std::vector<ScopeSpan> scope_spans(const Scopes& scopes, const Section& section);

}  // namespace respool::report
