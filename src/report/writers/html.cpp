#include "report/io/json_writer.h"
#include "report/model/spans.h"
#include "report/writers/writers.h"

namespace respool::report {
namespace {

// CMake makes a string of page.html with page.css and page.js inside it.
constexpr std::string_view kPage =
#include "report_page.inc"
    ;

void put_row(JsonWriter& json, std::initializer_list<double> numbers) {
  json.open("", '[');
  for (const double number : numbers) json.number("", number);
  json.close(']');
}

// The module tree and the timelines, as lists of numbers. Each text is written once.
std::string drawing_of(const Report& report) {
  const std::vector<Summary> summaries = summarise(report);
  std::map<std::string, size_t> index;
  std::vector<const std::string*> texts;
  const auto text = [&](std::string_view value) {
    const auto [place, is_new] = index.try_emplace(std::string(value), texts.size());
    if (is_new) texts.push_back(&place->first);
    return static_cast<double>(place->second);
  };
  JsonWriter json;
  json.open("", '{');
  json.open("sections", '[');
  for (const Summary& summary : summaries) {
    json.open("", '{');
    json.text("name", summary.section->name);
    json.open("modules", '[');
    for (const ModuleRow& row : summary.modules) put_row(json, {row.total.time, row.self, row.shared, row.total.ops});
    json.close(']');
    json.open("spans", '[');
    for (const ScopeSpan& span : scope_spans(report.scopes, *summary.section)) {
      put_row(json, {span.start, span.end - span.start, 1.0 * span.device, 1.0 * span.stream, 1.0 * span.scope});
    }
    json.close(']');
    json.open("events", '[');
    for (const Event& event : summary.section->events) {
      if (!event.on_device()) continue;
      put_row(json, {event.start, event.duration, 1.0 * event.device, 1.0 * event.stream, text(*event.name),
                     text(module_text(report, event)), text(*event.shapes)});
    }
    json.close(']');
    json.close('}');
  }
  json.close(']');
  json.open("texts", '[');
  for (const std::string* value : texts) json.text("", *value);
  json.close(']');
  json.close('}');
  return json.take();
}

}  // namespace

std::string write_html(const Report& report) {
  constexpr std::string_view kSlot = "{/*data*/}";
  const size_t at = kPage.find(kSlot);
  return std::string(kPage.substr(0, at)) + "{\"report\":" + write_json(report, false) +
         ",\"drawing\":" + drawing_of(report) + "}" + std::string(kPage.substr(at + kSlot.size()));
}

}  // namespace respool::report
