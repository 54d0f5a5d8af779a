#include <fmt/format.h>

#include <cmath>

#include "report/io/json_writer.h"
#include "report/model/spans.h"
#include "report/writers/writers.h"

namespace respool::report {
namespace {

// A section is a process, and each of its streams has a thread for its modules and one for its ops.
class PerfettoWriter {
 public:
  std::string write(const Report& report) {
    json_.open("", '{');
    json_.text("displayTimeUnit", "ns");
    json_.open("traceEvents", '[');
    for (const Section& section : report.sections) {
      ++process_;
      threads_.clear();
      put_name("process_name", 0, section.name);
      for (const ScopeSpan& span : scope_spans(report.scopes, section)) {
        open_span("module", report.scopes.short_name(span.scope), thread(span.device, span.stream, "modules"),
                  span.start, span.end);
        json_.text("path", report.scopes[span.scope].path);
        close_event();
      }
      for (const Event& event : section.events) put(report, event);
    }
    json_.close(']');
    json_.close('}');
    return json_.take();
  }

 private:
  void put(const Report& report, const Event& event) {
    const std::string_view kind = Event::kKindNames[static_cast<size_t>(event.kind)];
    open_span(kind, *event.name, thread(event.device, event.stream, event.on_device() ? "ops" : kind), event.start,
              event.start + event.duration);
    json_.text_if_any("module", module_text(report, event));
    json_.text_if_any("kernel", *event.kernel);
    json_.text_if_any("shapes", *event.shapes);
    json_.text_if_any("where", *event.where);
    json_.number_if_any("flops", event.flops);
    json_.number_if_any("bytes", event.bytes);
    close_event();
  }

  int thread(int32_t device, int32_t stream, std::string_view role) {
    const auto [place, is_new] = threads_.try_emplace({device, stream, role}, threads_.size() + 1);
    if (is_new) put_name("thread_name", place->second, fmt::format("{}: device {}, stream {}", role, device, stream));
    return place->second;
  }

  void open_event(std::string_view phase, std::string_view name, int thread) {
    json_.open("", '{');
    json_.text("ph", phase);
    json_.text("name", name);
    json_.number("pid", process_);
    json_.number("tid", thread);
  }

  // Both ends are whole nanoseconds, or rounding could make neighbours overlap, which Perfetto refuses.
  void open_span(std::string_view category, std::string_view name, int thread, double start, double end) {
    open_event("X", name, thread);
    json_.text("cat", category);
    json_.number("ts", std::round(start * 1e3) / 1e3);
    json_.number("dur", (std::round(end * 1e3) - std::round(start * 1e3)) / 1e3);
    json_.open("args", '{');
  }

  void put_name(std::string_view what, int thread, std::string_view name) {
    open_event("M", what, thread);
    json_.open("args", '{');
    json_.text("name", name);
    close_event();
  }

  void close_event() {
    json_.close('}');
    json_.close('}');
  }

  JsonWriter json_;
  int process_ = 0;
  std::map<std::tuple<int32_t, int32_t, std::string_view>, int> threads_;
};

}  // namespace

std::string write_perfetto(const Report& report) { return PerfettoWriter().write(report); }

}  // namespace respool::report
