#include "report/readers/load.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "report/analysis/by_order.h"
#include "report/analysis/ranks.h"
#include "report/io/error.h"
#include "report/io/text.h"
#include "report/readers/saved_report.h"
#include "report/readers/tenstorrent.h"
#include "report/readers/torch_trace.h"

namespace respool::report {
namespace {

struct Contents {
  std::vector<Section> sections;
  bool is_ours = false;
  bool is_graph = false;
};

bool starts_as_json(InputFile& source) {
  if (!source.more()) source.fail("the file is empty");
  if (source.window().starts_with("\xef\xbb\xbf")) source.skip(3);
  const std::string_view text = source.window();
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    source.fail("the file is in UTF-16. Save it as UTF-8");
  if (text.starts_with("PK\x03\x04"))
    source.fail("the file is a zip archive or a workbook. Unpack it, or save it as CSV");
  const size_t first = text.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && (text[first] == '{' || text[first] == '[');
}

Contents read_json(InputFile& source, Report& report, bool is_alone) {
  JsonStream json(source);
  TorchTrace trace(report);
  SavedReport saved(report);
  bool is_trace = false;
  const auto read_events = [&] {
    json.elements([&](Json event) {
      trace.add(event);
      is_trace = is_trace || event["ph"].is_string();
    });
  };
  std::map<int32_t, std::string> devices;
  try {
    if (json.peek() == '[') {
      read_events();
    } else {
      json.members([&](const std::string& key) {
        if (key == "traceEvents") {
          is_trace = true;
          read_events();
        } else if (key == "deviceProperties" || key == "computeProperties") {
          json.elements([&](Json device) {
            int64_t id = 0;
            if (device["id"].get(id)) id = std::ssize(devices);
            if (const auto name = text_at(device, "name"); !name.empty()) devices[static_cast<int32_t>(id)] = name;
          });
        } else if (!saved.read_member(key, json)) {
          json.skip();
        }
      });
    }
    json.expect_end();
    if (saved.has_version()) return {saved.finish(), true};
  } catch (const BadValue& bad) {
    source.fail(bad.problem);
  }
  if (!is_trace) {
    throw Error(
        fmt::format("{}:1: this JSON is neither a respool report, which has a \"format_version\", nor a "
                    "torch.profiler trace, which has \"traceEvents\"",
                    source.path()));
  }
  Contents contents;
  const std::vector<Event>& events = contents.sections.emplace_back(trace.finish("all")).events;
  if (std::ranges::none_of(events, &Event::on_device)) {
    throw Error(fmt::format("{}: {}", source.path(), trace.why_empty()));
  }
  report.device = trace.device(devices);
  for (const std::string& line : trace.omissions()) {
    report.warnings.push_back(is_alone ? line : fmt::format("{}: {}", file_name(source.path()), line));
  }
  contents.is_graph = trace.is_graph();
  return contents;
}

// An eager pass and replays that signposts mark become sections of their own.
void add_passes(Report& report) {
  std::optional<Section> eager = passes_named(report.sections[0], "eager");
  std::optional<Section> replay = passes_named(report.sections[0], "trace");
  if (eager && replay) attribute_by_order(*eager, *replay, report);
  if (eager) report.sections.push_back(std::move(*eager));
  if (!replay) return;
  std::map<int32_t, const Event*> replayed;  // by id
  for (const Event& event : replay->events) replayed[event.id] = &event;
  for (Event& event : report.sections[0].events) {
    const auto found = replayed.find(event.id);
    if (found == replayed.end()) continue;
    std::tie(event.scope, event.flops, event.unknown_flops) =
        std::tie(found->second->scope, found->second->flops, found->second->unknown_flops);
  }
  replay->name = "replay";
  report.sections.push_back(std::move(*replay));
}

// Two reports of one rank come from different runs.
bool are_ranks_of_one_run(const std::vector<Contents>& files) {
  std::set<std::string> names;
  return files.size() > 1 && std::ranges::all_of(files, [&](const Contents& file) {
           return std::ranges::all_of(file.sections, [&](const Section& section) {
             return section.rank >= 0 && names.insert(ranked_name(section)).second;
           });
         });
}

void add_json_files(std::vector<Contents> files, const std::vector<std::string>& paths, Report& report) {
  if (are_ranks_of_one_run(files)) {
    for (Contents& file : files) std::ranges::move(file.sections, std::back_inserter(report.sections));
    for (Section& section : report.sections) section.name = ranked_name(section);
    std::ranges::stable_sort(report.sections, {}, &Section::rank);
    return;
  }
  const bool is_pair =
      files.size() == 2 && !files[0].is_ours && !files[1].is_ours && files[0].is_graph != files[1].is_graph;
  if (is_pair) {
    report.sections.push_back(std::move(files[files[0].is_graph].sections[0]));
    report.sections.push_back(std::move(files[files[1].is_graph].sections[0]));
    report.sections[0].name = "eager";
    report.sections[1].name = "replay";
    return attribute_by_order(report.sections[0], report.sections[1], report);
  }
  for (size_t i = 0; i < files.size(); ++i) {
    for (Section& section : files[i].sections) {
      if (files.size() > 1) section.name = fmt::format("{}:{}:{}", i + 1, file_name(paths[i]), section.name);
      report.sections.push_back(std::move(section));
    }
  }
}

}  // namespace

Report load(const std::vector<std::string>& paths, const Selection& selection) {
  if (paths.empty()) throw Error("there is no file to read");
  Report report;
  Section rows{"all"};
  std::vector<Contents> files;
  for (const std::string& path : paths) {
    InputFile source(path);
    if (starts_as_json(source)) {
      files.push_back(read_json(source, report, paths.size() == 1));
    } else {
      read_tenstorrent(source, selection.tracing_mode, report, rows);
    }
    if (!files.empty() && !rows.events.empty()) throw Error(path + ": CSV and JSON files cannot be in one report");
  }
  if (report.title.empty() || paths.size() > 1) {
    report.title.clear();
    for (const std::string& path : paths) report.title.append(report.title.empty() ? "" : ", ") += file_name(path);
  }

  const bool is_csv = files.empty();
  const bool is_one_import = is_csv || (files.size() == 1 && !files[0].is_ours);
  if (is_csv) report.sections.push_back(std::move(rows));
  add_json_files(std::move(files), paths, report);
  if (is_one_import && !selection.ignore_signposts) {
    add_passes(report);
    if (selection.has_window()) report.sections.resize(1);
  }
  for (Section& section : report.sections) {
    try {
      cut_to_window(section, selection);
    } catch (const Error& error) {
      throw Error(fmt::format("{}: {}", fmt::join(paths, ", "), error.what()));
    }
    if (is_csv && selection.merge_devices) merge_devices(section);
    filter_events(section, selection);
    if (is_csv) lay_end_to_end(section);
  }
  limit_depth(report, selection.depth);
  return report;
}

}  // namespace respool::report
