#include <respool/report.h>

#include "report/readers/load.h"
#include "report/writers/writers.h"

namespace respool {

struct Report::Contents {
  report::Report report;
};

Report::Report(const std::vector<std::filesystem::path>& files, const std::string& start_signpost,
               const std::string& end_signpost)
    : contents_(std::make_shared<Contents>(
          Contents{report::load({files.begin(), files.end()}, {start_signpost, end_signpost})})) {}

std::vector<Report::Section> Report::sections() const {
  std::vector<Section> sections;
  for (const report::Summary& summary : summarise(contents_->report)) {
    const report::Totals& total = summary.total;
    sections.push_back({summary.section->name, total.ops, total.time, total.gap, summary.unattributed});
    for (const auto& [path, row] : rows_by_path(contents_->report.scopes, summary)) {
      sections.back().modules.push_back({std::string(path), row.total.time, row.self, row.total.ops});
    }
  }
  return sections;
}

std::string Report::render(Format format) const {
  const report::Report& report = contents_->report;
  if (format == Format::Json) return write_json(report);
  if (format == Format::Csv) return write_csv(report, {});
  if (format == Format::Html) return write_html(report);
  if (format == Format::Perfetto) return write_perfetto(report);
  return write_text(report, {}, format == Format::Markdown);
}

}  // namespace respool
