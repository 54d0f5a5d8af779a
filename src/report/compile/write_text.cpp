#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "report/compile/writers.h"
#include "report/io/document.h"
#include "report/io/text.h"

namespace respool::report {

std::string title_of(const CompiledFrame& frame, const CompiledGraph* graph) {
  std::string title = frame.module_type.empty() ? frame.function : frame.module_type + "." + frame.function;
  if (title.empty()) title = frame.id.empty() ? "(without Dynamo)" : "(traced earlier)";
  if (frame.resumed) title += ", resumed";
  if (graph && graph->kind == "backward") title += ", backward";
  return title;
}

std::string short_place(std::string_view where) { return std::string(where.substr(where.rfind('/') + 1)); }

std::string bytes_text(double bytes) {
  constexpr std::array kUnits = {"B", "kB", "MB", "GB", "TB"};
  size_t unit = 0;
  for (; bytes >= 999.5 && unit + 1 < kUnits.size(); ++unit) bytes /= 1000;
  return bytes > 0 ? fmt::format("{:.3g} {}", bytes, kUnits[unit]) : "";
}

std::string compiles_as_text(const Compiles& compiles, bool markdown) {
  constexpr size_t kLongestReason = 200;
  Document document(markdown);
  document.title(compiles.graphs.empty() ? "torch.compile made no graph"
                                         : fmt::format("torch.compile made {} graph{}", compiles.graphs.size(),
                                                       compiles.graphs.size() == 1 ? "" : "s"));
  Table table{{"id", "function", "source", "cache", "generated kernels", "extern", "compile time"}, "llllrrr"};
  std::vector<std::string> notes = compiles.warnings;
  const auto note = [&](const CompiledFrame& frame, const CompiledGraph* graph, std::string_view text) {
    notes.push_back(fmt::format("{}{}{}: {}", frame.id, frame.id.empty() ? "" : " ", title_of(frame, graph), text));
  };
  const auto brief = [](std::string_view text) { return shortened(text.substr(0, text.find('\n')), kLongestReason); };
  for (const CompiledFrame& frame : compiles.frames) {
    for (const std::string& reason : frame.recompile_reasons)
      note(frame, nullptr, "recompiled, since " + brief(reason));
    for (const GraphBreak& entry : frame.breaks)
      note(frame, nullptr, fmt::format("graph break at {}: {}", short_place(entry.where), brief(entry.reason)));
    if (!frame.error.empty()) note(frame, nullptr, "failed: " + brief(frame.error));
  }
  for (const CompiledGraph& graph : compiles.graphs) {
    const CompiledFrame& frame = compiles.frames[graph.frame];
    const auto externs = std::ranges::count(graph.launches, "extern", &KernelLaunch::kind);
    const auto count = [&](int64_t launches) { return graph.has_unread_kernels ? "?" : std::to_string(launches); };
    table.rows.push_back({{frame.id, title_of(frame, &graph), short_place(frame.where), graph.cache,
                           count(std::ssize(graph.launches) - externs), count(externs),
                           graph.duration > 0 ? time_text(graph.duration) : ""}});
    if (graph.error != frame.error && !graph.error.empty()) note(frame, &graph, "failed: " + brief(graph.error));
    for (const std::string& text : graph.notes) note(frame, &graph, text);
  }
  document.table(table);
  document.items(notes);
  return document.take();
}

}  // namespace respool::report
