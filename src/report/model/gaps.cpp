#include "report/model/gaps.h"

#include <algorithm>

namespace respool::report {

void find_gaps(Section& section) {
  constexpr double kWakeUp = 20;  // microseconds that a stream may take to go on after what it waited for
  std::map<int32_t, std::vector<Event*>> kernels;  // by device
  std::map<int32_t, std::vector<double>> upload_ends;
  for (Event& event : section.events) {
    if (event.kind == Event::Kind::Device) kernels[event.device].push_back(&event);
    if (event.kind == Event::Kind::Upload) upload_ends[event.device].push_back(event.start + event.duration);
  }
  for (auto& [device, events] : kernels) {
    std::vector<double>& ends = upload_ends[device];
    std::sort(ends.begin(), ends.end());
    std::stable_sort(events.begin(), events.end(), [](const Event* a, const Event* b) { return a->start < b->start; });
    double busy_until = events[0]->start;
    for (Event* event : events) {
      event->gap = std::max(event->stall, event->start - busy_until);
      const auto later = std::upper_bound(ends.begin(), ends.end(), event->start);
      if (later != ends.begin() && event->start - later[-1] <= kWakeUp) {
        event->stall = std::max(0.0, later[-1] - busy_until);
      }
      busy_until = std::max(busy_until, event->start + event->duration);
    }
  }
}

}  // namespace respool::report
