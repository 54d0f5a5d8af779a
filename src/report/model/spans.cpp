#include "report/model/spans.h"

#include <algorithm>

namespace respool::report {

std::vector<ScopeSpan> scope_spans(const Scopes& scopes, const Section& section) {
  std::vector<ScopeSpan> spans;
  std::map<std::pair<int32_t, int32_t>, std::vector<size_t>> open;  // by stream, the outermost first
  std::vector<ScopeId> chain;
  for (const Event& event : section.events) {
    if (!event.on_device()) continue;
    chain.clear();
    for (ScopeId scope = event.scope; scope > kRoot; scope = scopes[scope].parent) chain.push_back(scope);
    std::reverse(chain.begin(), chain.end());
    std::vector<size_t>& stack = open[{event.device, event.stream}];
    size_t kept = 0;
    while (kept < std::min(stack.size(), chain.size()) && spans[stack[kept]].scope == chain[kept]) ++kept;
    stack.resize(kept);
    for (size_t level = kept; level < chain.size(); ++level) {
      stack.push_back(spans.size());
      spans.push_back({chain[level], event.device, event.stream, event.start, event.start});
    }
    for (const size_t span : stack) spans[span].end = std::max(spans[span].end, event.start + event.duration);
  }
  return spans;
}

}  // namespace respool::report
