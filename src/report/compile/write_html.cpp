// The index page of an inspection. It has no script: each part opens as a <details>.

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "report/compile/generated_code.h"
#include "report/compile/join.h"
#include "report/compile/writers.h"
#include "report/io/text.h"

namespace respool::report {
namespace {

constexpr std::string_view kProfilePage =
#include "report_page.inc"
    ;

constexpr std::string_view kIndexStyle = R"(
a { color: #3b82f6; text-decoration: none; }
th { cursor: auto; }
td { white-space: normal; overflow-wrap: anywhere; vertical-align: top; max-width: 460px; }
td.number { white-space: nowrap; }
summary { cursor: pointer; }
section { border-top: 1px solid var(--line); margin-top: 24px; }
section > details { margin: 6px 0; }
section > details > summary { font-weight: 600; }
pre { font-size: 12px; overflow: auto; max-height: 560px; padding: 8px; margin: 4px 0; background: #8881; }
#totals > div { border-color: #3b82f6; }
.alarm { border-left: 5px solid #e8833a; padding-left: 10px; margin: 6px 0; }
.stages { position: relative; margin: 8px 0; }
.stages i { position: absolute; height: 16px; box-sizing: border-box; overflow: hidden; white-space: nowrap;
  font: 11px/16px system-ui, sans-serif; text-indent: 3px; border-right: 1px solid Canvas; background: #3b82f640; }
)";

std::string for_html(std::string_view text) {
  std::string result;
  for (const char symbol : text) {
    const size_t special = std::string_view("<>&\"").find(symbol);
    constexpr std::array kEntities = {"&lt;", "&gt;", "&amp;", "&quot;"};
    special == std::string_view::npos ? result += symbol : result += kEntities[special];
  }
  return result;
}

std::string folded(std::string_view summary, std::string_view body, bool open = false) {
  return fmt::format("<details{}><summary>{}</summary>{}</details>\n", open ? " open" : "", summary, body);
}

std::string preformatted(std::string_view text) { return fmt::format("<pre>{}</pre>", for_html(text)); }

std::string place_html(std::string_view where) {
  return fmt::format(R"(<span title="{}">{}</span>)", for_html(where), for_html(short_place(where)));
}

std::string module_html(std::string_view module) { return module.empty() ? "(itself)" : for_html(module); }

// Cells are HTML. A header that ends in a space is that of a column of numbers.
class HtmlTable {
 public:
  HtmlTable(std::initializer_list<std::string_view> header) : header_(header) {}

  void add(std::initializer_list<std::string_view> cells) {
    rows_ += "<tr>";
    size_t column = 0;
    for (const std::string_view cell : cells) rows_ += fmt::format("<td{}>{}</td>", style(column++), cell);
    rows_ += "</tr>\n";
  }

  std::string html() const {
    std::string head;
    for (size_t column = 0; column < header_.size(); ++column)
      head += fmt::format("<th{}>{}</th>", style(column), header_[column]);
    return fmt::format("<div class=\"wide\"><table><thead><tr>{}</tr></thead><tbody>\n{}</tbody></table></div>", head,
                       rows_);
  }

 private:
  std::string_view style(size_t column) const { return header_[column].ends_with(' ') ? " class=\"number\"" : ""; }

  std::vector<std::string_view> header_;
  std::string rows_;
};

class IndexPage {
 public:
  IndexPage(const Compiles& compiles, bool links) : all_(compiles), links_(links), stages_(compiles.frames.size()) {
    for (const CompileEvent& event : all_.events) {
      if (event.kind == "stage" && event.frame >= 0) stages_[event.frame].push_back(&event);
    }
    for (const CompileFile& file : all_.files) files_.emplace(file.path.substr(0, file.path.rfind('/')), file.path);
  }

  std::string run() {
    const size_t style = kProfilePage.find("<style>");
    page_ = fmt::format(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
        "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        "<title>What torch.compile made</title>\n{}{}</style>\n</head>\n<body>\n<h1>What torch.compile made</h1>\n",
        kProfilePage.substr(style, kProfilePage.find("</style>") - style), kIndexStyle);
    add_totals();
    for (const std::string& warning : all_.warnings) add_alarm("Incomplete", warning);
    add_overview();
    std::set<size_t> shown;
    for (size_t i = 0; i < all_.graphs.size(); ++i) add_graph(i, shown.insert(all_.graphs[i].frame).second);
    for (size_t frame = 0; frame < all_.frames.size(); ++frame) {
      if (shown.contains(frame)) continue;
      add_heading(fmt::format("frame{}", frame), all_.frames[frame], nullptr);
      add_frame(frame);
      page_ += "</section>\n";
    }
    return page_ + "</body>\n</html>\n";
  }

 private:
  void add_alarm(std::string_view title, std::string_view text, std::string_view details = "") {
    const std::string line = fmt::format("<b>{}</b> {}", title, for_html(text));
    page_ +=
        fmt::format("<div class=\"alarm\">{}</div>\n", details.empty() ? line : folded(line, preformatted(details)));
  }

  void add_error(std::string_view error) {
    if (!error.empty()) add_alarm("Failed", error.substr(0, error.find('\n')), error);
  }

  void add_totals() {
    size_t launches = 0, hits = 0, breaks = 0, recompiles = 0;
    double duration = 0;
    for (const CompiledFrame& frame : all_.frames) {
      breaks += frame.breaks.size();
      recompiles += !frame.recompile_reasons.empty();
      if (frame.dynamo_graph.empty()) duration += frame.duration;
    }
    for (const CompiledGraph& graph : all_.graphs) {
      launches += graph.launches.size();
      hits += graph.cache == "hit";
      duration += graph.duration;
    }
    const auto total = [](std::string_view name, const auto& value) {
      return fmt::format("<div>{}<br><b>{}</b></div>", name, value);
    };
    page_ += "<div id=\"totals\">" + total("graphs", all_.graphs.size()) + total("kernel launches", launches) +
             total("cache hits", hits) + total("graph breaks", breaks) + total("recompiles", recompiles) +
             total("compile time", time_text(duration)) + "</div>\n";
  }

  void add_overview() {
    if (all_.graphs.empty()) return;
    HtmlTable table{"id", "function", "source", "cache", "events", "launches ", "compile time "};
    for (size_t i = 0; i < all_.graphs.size(); ++i) {
      const CompiledGraph& graph = all_.graphs[i];
      const CompiledFrame& frame = all_.frames[graph.frame];
      std::vector<std::string_view> events;
      if (graph.kind != "backward" && !frame.recompile_reasons.empty()) events.emplace_back("recompile");
      if (graph.kind != "backward" && !frame.breaks.empty()) events.emplace_back("graph break");
      if (!graph.error.empty()) events.emplace_back("failed");
      table.add({for_html(frame.id), fmt::format("<a href=\"#graph{}\">{}</a>", i, for_html(title_of(frame, &graph))),
                 place_html(frame.where), for_html(graph.cache), fmt::format("{}", fmt::join(events, ", ")),
                 graph.has_unread_kernels ? "?" : std::to_string(graph.launches.size()),
                 graph.duration > 0 ? time_text(graph.duration) : ""});
    }
    page_ += "<h2>Graphs <span class=\"faint\">In order of compilation.</span></h2>\n" + table.html();
  }

  void add_heading(std::string_view anchor, const CompiledFrame& frame, const CompiledGraph* graph) {
    page_ += fmt::format("<section id=\"{}\"><h2>{} {} <span class=\"faint\">{} {}</span></h2>\n<p>", anchor,
                         for_html(frame.id), for_html(title_of(frame, graph)), for_html(frame.where),
                         graph ? "" : "(no graph)");
    const auto [first, last] = files_.equal_range(graph ? graph->folder : frame.folder);
    for (auto file = first; links_ && file != last; ++file) {
      page_ += fmt::format("<a href=\"{}\">{}</a>&emsp;", for_html(file->second), for_html(short_place(file->second)));
    }
    page_ += "</p>\n";
  }

  void add_frame(size_t index) {
    const CompiledFrame& frame = all_.frames[index];
    for (const std::string& reason : frame.recompile_reasons) add_alarm("Recompiled", reason);
    for (const GraphBreak& entry : frame.breaks)
      add_alarm("Graph break", short_place(entry.where) + ": " + entry.reason, entry.details);
    add_error(frame.error);
    add_stages(stages_[index]);
  }

  // Outermost stages, such as the forward's compile and the backward's, stand end to end.
  void add_stages(const std::vector<const CompileEvent*>& stages) {
    constexpr double kThinnest = 0.002;
    constexpr int kRow = 17;
    double total = 0;
    for (const CompileEvent* stage : stages) total += stage->depth == 0 ? stage->duration : 0;
    if (total <= 0) return;
    std::string bars;
    double done = 0, shift = 0;
    std::vector<std::pair<const CompileEvent*, int>> open;  // with their rows
    int rows = 0;
    for (const CompileEvent* stage : stages) {
      if (stage->depth == 0) shift = std::exchange(done, done + stage->duration) - stage->start;
      while (!open.empty() && open.back().first->depth >= stage->depth) open.pop_back();
      // A stage that fills its parent would only add a row.
      const bool adds_nothing = !open.empty() && stage->duration > 0.95 * open.back().first->duration;
      if (adds_nothing || stage->duration < kThinnest * total) continue;
      const int row = open.empty() ? 0 : open.back().second + 1;
      open.emplace_back(stage, row);
      rows = std::max(rows, row + 1);
      const double width = std::min(stage->duration / total, 1.0);
      bars += fmt::format(R"(<i style="left:{0:.2f}%;width:{1:.2f}%;top:{2}px" title="{3}">{3}</i>)",
                          100 * std::clamp((stage->start + shift) / total, 0.0, 1 - width), 100 * width, row * kRow,
                          for_html(stage->name) + " " + time_text(stage->duration));
    }
    page_ +=
        folded("Stages", fmt::format(R"(<div class="stages" style="height:{}px">{}</div>)", rows * kRow, bars), true);
  }

  void add_graph(size_t index, bool with_frame) {
    const CompiledGraph& graph = all_.graphs[index];
    const CompiledFrame& frame = all_.frames[graph.frame];
    add_heading(fmt::format("graph{}", index), frame, &graph);
    for (const std::string& note : graph.notes) add_alarm("Note", note);
    if (graph.error != frame.error) add_error(graph.error);
    if (with_frame) add_frame(graph.frame);
    if (!graph.launches.empty()) add_launches(graph, index);
    if (!graph.fusions.empty()) {
      HtmlTable table{"nodes", "and", "decision"};
      for (const FusionDecision& fusion : graph.fusions) {
        table.add({for_html(fusion.first), for_html(fusion.second),
                   fusion.fused ? "fused" : "apart: " + for_html(fusion.reason)});
      }
      page_ += folded(fmt::format("Fusion decisions ({})", graph.fusions.size()), table.html());
    }
    if (!graph.buffers.empty()) {
      HtmlTable table{"buffer", "kind", "type", "shape", "size "};
      for (const GraphBuffer& buffer : graph.buffers) {
        table.add({for_html(buffer.name), for_html(buffer.kind), for_html(buffer.dtype),
                   for_html(fmt::format("[{}]", fmt::join(buffer.shape, ", "))), bytes_text(buffer.bytes)});
      }
      page_ += folded(fmt::format("Buffers ({})", graph.buffers.size()), table.html());
    }
    if (const std::vector<std::string> guards = read_guards(frame.guard_tree); with_frame && !guards.empty()) {
      page_ +=
          folded(fmt::format("Guards ({})", guards.size()), preformatted(fmt::format("{}", fmt::join(guards, "\n"))));
    }
    if (with_frame && !links_ && !frame.dynamo_graph.empty())
      page_ += folded("Dynamo's graph", preformatted(frame.dynamo_graph));
    if (!links_ && !graph.post_grad.empty()) page_ += folded("Post-grad graph", preformatted(graph.post_grad));
    if (!links_ && !graph.source.empty()) page_ += folded("Generated code", preformatted(graph.source));
    page_ += "</section>\n";
  }

  void add_launches(const CompiledGraph& graph, size_t index) {
    constexpr size_t kMaxOpen = 40;
    const std::vector<std::string_view> lines = lines_of(graph.source);
    HtmlTable table{"kernel", "modules", "source", "ops", "moves ", "line "};
    std::string sources;
    std::set<int> defined;
    for (const KernelLaunch& launch : graph.launches) {
      std::string name = for_html(launch.name);
      if (launch.first_line > 0 && defined.insert(launch.first_line).second) {
        const auto first = lines.begin() + launch.first_line - 1;
        const std::string text = fmt::format("{}", fmt::join(first, lines.begin() + launch.last_line, "\n"));
        sources +=
            folded(name, fmt::format("<div id=\"kernel{}_{}\">{}</div>", index, launch.first_line, preformatted(text)));
      }
      if (launch.first_line > 0) name = fmt::format("<a href=\"#kernel{}_{}\">{}</a>", index, launch.first_line, name);
      const KernelSites sites = sites_of(launch);
      std::string modules, places, ops;
      for (const std::string& module : sites.modules) modules += module_html(module) + "<br>";
      for (const std::string& where : sites.lines) places += place_html(where) + "<br>";
      for (const GraphNode& op : launch.ops) {
        ops += fmt::format("{} <span class=\"faint\">{} {}</span><br>", for_html(op.target),
                           op.module ? module_html(*op.module) : "", for_html(short_place(op.where)));
      }
      if (!launch.nodes.empty()) ops += for_html(fmt::format("scheduler nodes: {}", fmt::join(launch.nodes, ", ")));
      if (!ops.empty())
        ops = folded(launch.ops.size() == 1 ? for_html(launch.ops[0].target) : fmt::format("{} ops", launch.ops.size()),
                     ops);
      table.add(
          {name, modules, places, ops, bytes_text(launch.bytes), launch.line > 0 ? std::to_string(launch.line) : ""});
    }
    page_ += folded(fmt::format("Kernel launches ({})", graph.launches.size()), table.html(),
                    graph.launches.size() <= kMaxOpen);
    if (!defined.empty()) page_ += folded(fmt::format("Generated kernels ({})", defined.size()), sources);
  }

  const Compiles& all_;
  bool links_;
  std::vector<std::vector<const CompileEvent*>> stages_;  // by frame
  std::multimap<std::string, std::string> files_;         // by folder
  std::string page_;
};

}  // namespace

std::string compiles_as_html(const Compiles& compiles, bool links) { return IndexPage(compiles, links).run(); }

}  // namespace respool::report
