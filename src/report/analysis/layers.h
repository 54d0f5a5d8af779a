#pragma once

#include "report/model/summary.h"

// Numbered siblings, such as the layers of a list.
namespace respool::report {

// A scope's name without the number at its end. The whole name if it has none.
std::string_view stem_of(const Scopes& scopes, ScopeId scope);

struct SlowLayer {
  ScopeId scope;
  double time;        // of its median sample
  double usual_time;  // of its list's median layer, likewise
  size_t layers;      // in its list
  size_t samples;
};

// The layers that take much longer than their like, and do so again and again: one sample can be a stall of the
// machine's. A sample is a call of the section, or, where that does not count its calls, of the layer. The worst first.
std::vector<SlowLayer> slow_layers(const Report& report, const Summary& summary);

}  // namespace respool::report
