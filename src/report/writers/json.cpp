#include "report/analysis/findings.h"
#include "report/analysis/ranks.h"
#include "report/io/json_writer.h"
#include "report/writers/writers.h"

namespace respool::report {
namespace {

void put_totals(JsonWriter& json, const Totals& total) {
  json.number("device_ops", total.ops);
  json.number("device_us", total.time);
  json.number("gap_us", total.gap);
  json.number("stall_us", total.stall);
  json.number_or_null("flops", total.known_flops());
  json.number_or_null("bytes", total.bytes);
  json.number_or_null("matmul_share", total.compute_share());
  json.number_or_null("bandwidth_share", total.memory_share());
}

void put_module(JsonWriter& json, std::string_view path, const ModuleRow& row) {
  json.open("", '{');
  json.text("path", path);
  put_totals(json, row.total);
  json.number("self_us", row.self);
  json.number("shared_us", row.shared);
  json.text("where", *row.where);
  json.close('}');
}

void put_operator(JsonWriter& json, const Report& report, const OperatorRow& row) {
  const Event& event = *row.sample;
  json.open("", '{');
  event.scope == kNoScope ? json.literal("module", "null") : json.text("module", report.scopes[event.scope].path);
  json.text("name", *event.name);
  json.text("kernel", *event.kernel);
  json.text("shapes", *event.shapes);
  json.text("where", *event.where);
  json.text_if_any("code", *event.code);
  json.literal("fallback", event.fallback ? "true" : "false");
  put_totals(json, row.total);
  json.open("shared_by", '[');
  if (event.sharers >= 0) {
    for (const ScopeId scope : report.sharers[event.sharers]) json.text("", report.scopes[scope].path);
  }
  json.close(']');
  json.close('}');
}

void put_event(JsonWriter& json, const Report& report, const Event& event) {
  json.open("", '{');
  json.number("id", event.id);
  json.text("name", *event.name);
  if (event.kind != Event::Kind::Device) json.text("kind", Event::kKindNames[static_cast<size_t>(event.kind)]);
  if (event.scope != kNoScope) json.number("scope", event.scope);
  if (event.fallback) json.literal("fallback", "true");
  json.number("start_us", event.start);
  json.number("duration_us", event.duration);
  json.number_if_any("gap_us", event.gap);
  json.number_if_any("stall_us", event.stall);
  json.number_if_any("device", event.device);
  json.number_if_any("stream", event.stream);
  json.text_if_any("kernel", *event.kernel);
  json.text_if_any("grid", *event.grid);
  json.text_if_any("shapes", *event.shapes);
  json.text_if_any("memory", *event.memory);
  json.text_if_any("where", *event.where);
  json.text_if_any("code", *event.code);
  json.number_if_any("flops", event.flops);
  json.text_if_any("unknown_flops", kUnknownFlopsNames[static_cast<size_t>(event.unknown_flops)]);
  json.number_if_any("bytes", event.bytes);
  json.number_if_any("compute_floor_us", event.compute_floor);
  json.number_if_any("memory_floor_us", event.memory_floor);
  if (event.sharers >= 0) {
    json.open("shared_by", '[');
    for (const ScopeId scope : report.sharers[event.sharers]) json.number("", scope);
    json.close(']');
  }
  json.close('}');
}

void put_section(JsonWriter& json, const Report& report, const Summary& summary, bool with_events) {
  const Section& section = *summary.section;
  json.open(section.name, '{');
  json.number("calls", static_cast<double>(section.calls));
  if (section.rank >= 0) json.number("rank", section.rank);
  put_totals(json, summary.total);
  json.number("unattributed_us", summary.unattributed);
  json.number("upload_us", summary.uploads);
  json.number("fallback_us", summary.fallback);
  json.number("host_us", summary.host);
  json.number_or_null("elapsed_us", section.elapsed);
  json.number_or_null("profiled_us", section.profiled);
  json.number("dropped_events", static_cast<double>(section.dropped));
  json.open("findings", '[');
  for (const Finding& finding : findings_of(report, summary)) {
    json.open("", '{');
    json.text("kind", finding.kind);
    json.text("module", finding.module);
    json.text("text", finding.text);
    json.close('}');
  }
  json.close(']');
  json.open("modules", '[');
  for (const auto& [path, row] : rows_by_path(report.scopes, summary)) put_module(json, path, row);
  json.close(']');
  json.open("operators", '[');
  for (const OperatorRow& row : summary.operators) put_operator(json, report, row);
  json.close(']');
  if (with_events) {
    json.open("events", '[');
    for (const Event& event : section.events) put_event(json, report, event);
    json.close(']');
  }
  json.close('}');
}

void put_ranks(JsonWriter& json, const std::vector<RankComparison>& comparisons) {
  if (comparisons.empty()) return;
  json.open("slowest_ranks", '{');
  for (const RankComparison& comparison : comparisons) {
    json.open(comparison.name, '[');
    for (const RankRow& row : comparison.rows) {
      json.open("", '{');
      json.text("path", row.path);
      json.number("rank", row.slowest.rank);
      json.number("device_us", row.slowest.time);
      json.number("fastest_rank", row.fastest.rank);
      json.number("fastest_us", row.fastest.time);
      json.close('}');
    }
    json.close(']');
  }
  json.close('}');
}

}  // namespace

std::string write_json(const Report& report, bool with_events) {
  JsonWriter json;
  json.open("", '{');
  json.number("format_version", kFormatVersion);
  json.text("title", report.title);
  json.text("device", report.device);
  json.open("warnings", '[');
  for (const std::string& warning : report.warnings) json.text("", warning);
  json.close(']');
  json.open("fallbacks", '[');
  for (const Fallback& fallback : report.fallbacks) {
    json.open("", '{');
    json.text("module", fallback.module);
    json.text("reason", fallback.reason);
    json.text("where", fallback.where);
    json.close('}');
  }
  json.close(']');
  json.open("scopes", '[');
  for (ScopeId scope = kRoot; scope < report.scopes.size(); ++scope) {
    json.open("", '{');
    json.text("path", report.scopes[scope].path);
    if (scope != kRoot) json.number("parent", report.scopes[scope].parent);
    json.close('}');
  }
  json.close(']');
  const std::vector<Summary> summaries = summarise(report);
  put_ranks(json, compare_ranks(report.scopes, summaries));
  json.open("sections", '{');
  for (const Summary& summary : summaries) put_section(json, report, summary, with_events);
  json.close('}');
  json.close('}');
  return json.take();
}

}  // namespace respool::report
