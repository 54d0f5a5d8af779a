#include <fmt/format.h>

#include "report/io/text.h"
#include "report/writers/writers.h"

namespace respool::report {

std::string write_csv(const Report& report, const Layout& layout) {
  std::string text =
      "section,id,kind,module,name,kernel,shapes,device,stream,start_us,device_us,gap_us,stall_us,flops,bytes,"
      "matmul_share,bandwidth_share,shared_by,where\n";
  const auto known = [](double value) { return value > 0 ? fmt::format("{:.12g}", value) : ""; };
  for (const Section& section : report.sections) {
    for (const Event& event : section.events) {
      if (event.kind == Event::Kind::Signpost && !layout.signposts) continue;
      const auto share = [&](double floor) { return known(event.duration > 0 ? floor / event.duration : 0); };
      std::string sharers;
      if (event.sharers >= 0) {
        for (const ScopeId scope : report.sharers[event.sharers]) sharers += report.scopes[scope].path + " ";
      }
      text += fmt::format(
          "{},{},{},{},{},{},{},{},{},{:.4f},{:.4f},{:.4f},{:.4f},{},{},{},{},{},{}\n", for_csv(section.name), event.id,
          Event::kKindNames[static_cast<size_t>(event.kind)], for_csv(module_text(report, {.scope = event.scope})),
          for_csv(*event.name), for_csv(*event.kernel), for_csv(*event.shapes), event.device, event.stream, event.start,
          event.duration, event.gap, event.stall, known(event.flops), known(event.bytes), share(event.compute_floor),
          share(event.memory_floor), for_csv(trimmed(sharers)), for_csv(*event.where));
    }
  }
  return text;
}

}  // namespace respool::report
