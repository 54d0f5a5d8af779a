#include "report/readers/tenstorrent.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <numeric>

#include "report/analysis/tenstorrent_cost.h"
#include "report/io/csv_rows.h"
#include "report/io/error.h"
#include "report/io/text.h"

namespace respool::report {
namespace {

constexpr size_t kAbsent = std::string_view::npos;
constexpr int kMaxTitleLines = 20;
constexpr std::string_view kKernelTime = "DEVICE KERNEL DURATION [ns]";

// Moves to the header, and returns the separator that it uses.
char find_header(InputFile& source) {
  for (int line = 0; line < kMaxTitleLines; ++line) {
    if (source.window().size() < (64 << 10)) source.more();
    const std::string_view text = source.window().substr(0, source.window().find('\n'));
    if (has_any(lowered(text), {"op code", "op_code"})) {
      const size_t at = text.find_first_of(",;\t|");
      return at == kAbsent ? ',' : text[at];
    }
    if (text.size() == source.window().size()) break;
    source.skip(text.size() + 1);
  }
  throw Error(
      fmt::format("{}:1: this is not a respool report, a torch.profiler trace or a Tenstorrent CSV: it is not "
                  "JSON, and none of its first {} lines has the column OP CODE",
                  source.path(), kMaxTitleLines));
}

class TenstorrentReader {
 public:
  TenstorrentReader(InputFile& source, Report& report) : rows_(source, find_header(source)), report_(report) {
    rows_.next();
    width_ = rows_.size();
    for (size_t i = 0; i < width_; ++i) {
      if (!columns_.emplace(key_of(rows_[i]), i).second && key_of(rows_[i]) == key_of(kKernelTime)) {
        rows_.fail(fmt::format("the column {} is there twice", kKernelTime));
      }
    }
    for (const std::string_view name : {std::string_view("OP CODE"), std::string_view("OP TYPE"), kKernelTime}) {
      if (column(name) == kAbsent) rows_.fail(fmt::format("the header lacks the column {}", name));
    }
  }

  bool next() { return rows_.next(); }
  double host_time() { return number("HOST START TS").value_or(0); }
  bool is_replayed() { return !text("METAL TRACE REPLAY SESSION ID").empty(); }

  Event event(int32_t id) {
    const std::string type = lowered(text("OP TYPE"));
    check_width(type == "signpost");
    if (type.empty() || text("OP CODE").empty()) rows_.fail("the row has no OP CODE or no OP TYPE");
    if (type == "op type") rows_.fail("the header is here again. Give each file to `respool report` on its own");
    Event event{.id = id, .name = report_.names(text("OP CODE"))};
    if (type == "signpost") {
      event.kind = Event::Kind::Signpost;
    } else if (type != "tt_dnn_device") {
      if (type != "python_fallback" && type != "tt_dnn_cpu")
        flagged_["an unknown OP TYPE, which counts as a host op"].push_back(id);
      event.kind = Event::Kind::Host;
      event.duration = std::clamp(number("HOST DURATION [ns]").value_or(0) / 1e3, 0.0, kLongestTime);
    } else {
      const double device = number("DEVICE ID").value_or(0);
      if (device < 0 || device > 65535) rows_.fail(fmt::format("DEVICE ID is {}: expected 0 to 65535", device));
      event.device = static_cast<int32_t>(device);
      read_times(event);
      read_work(event);
    }
    return event;
  }

  void add_warnings(const std::string& path) {
    for (const auto& [problem, rows] : flagged_) {
      report_.warnings.push_back(fmt::format("{}: {} {} {}; the first has id {}.", path, rows.size(),
                                             rows.size() == 1 ? "op has" : "ops have", problem, rows[0]));
    }
  }

 private:
  static std::string key_of(std::string_view name) {
    std::string key = lowered(name);
    std::replace(key.begin(), key.end(), '_', ' ');
    return key.substr(0, key.find(" pad[logical]"));
  }

  size_t column(std::string_view name) {
    auto known = looked_up_.find(name);
    if (known == looked_up_.end()) {
      const auto found = columns_.find(key_of(name));
      known = looked_up_.emplace(name, found == columns_.end() ? kAbsent : found->second).first;
    }
    return known->second;
  }
  std::string_view text(std::string_view name) { return rows_[column(name)]; }
  std::optional<double> number(std::string_view name) { return rows_.number(column(name), name); }

  // A spreadsheet may leave out the empty cells at the end of a row.
  void check_width(bool is_signpost) {
    const bool is_cut = rows_.size() < width_ && !rows_.has_line_end();
    bool has_extra = false;
    for (size_t i = width_; i < rows_.size(); ++i) has_extra |= !rows_[i].empty();
    const bool lacks_time =
        !is_signpost && rows_.size() <= column(kKernelTime) && lowered(text("OP TYPE")) != "python_fallback";
    if (!is_cut && !has_extra && !lacks_time) return;
    rows_.fail(fmt::format("{}the row has {} cells, and the header {}", is_cut ? "the file is cut short: " : "",
                           rows_.size(), width_));
  }

  void read_times(Event& event) {
    const auto flag = [&](std::string_view problem) { flagged_[problem].push_back(event.id); };
    const std::optional<double> duration = number(kKernelTime);
    const std::optional<double> firmware = number("DEVICE FW DURATION [ns]");
    const double gap = number("OP TO OP LATENCY [ns]").value_or(0) / 1e3;
    if (!duration) {
      flag("no duration");
    } else if (*duration < 0 || *duration / 1e3 > kLongestTime) {
      flag("an impossible duration (negative, or over an hour), which counts as 0");
    } else {
      event.duration = *duration / 1e3;
      if (firmware && *firmware > 0 && *duration > *firmware * 1.01) {
        flag("an impossible duration (longer than the firmware around it ran), which counts as written");
      }
    }
    if (gap < 0 || gap > kLongestTime) {
      flag("an impossible gap (negative, or over an hour), which counts as 0");
    } else {
      event.gap = gap;
    }
  }

  TenstorrentTensor tensor(const std::string& prefix) {
    TenstorrentTensor result{.type = text(prefix + "DATATYPE"), .memory = text(prefix + "MEMORY")};
    for (size_t d = 0; d < 4; ++d) result.sizes[d] = leading_number(text(prefix + "WZYX"[d]));
    return result;
  }

  void read_work(Event& event) {
    const TenstorrentOp op{.name = *event.name,
                           .architecture = text("DEVICE ARCH"),
                           .attributes = text("ATTRIBUTES"),
                           .fidelity = text("MATH FIDELITY"),
                           .cores = number("CORE COUNT").value_or(0),
                           .available_cores = number("AVAILABLE WORKER CORE COUNT").value_or(0),
                           .inputs = {tensor("INPUT_0_"), tensor("INPUT_1_")},
                           .output = tensor("OUTPUT_0_")};
    std::string shapes;
    for (const TenstorrentTensor& input : op.inputs) {
      if (input.sizes[3] == 0) continue;
      shapes += fmt::format("{}{}[{}]", shapes.empty() ? "" : " ", lowered(input.type), fmt::join(input.sizes, ","));
    }
    event.shapes = report_.names(shapes);
    std::string_view memory = op.inputs[0].memory;
    if (memory.starts_with("DEV_")) memory.remove_prefix(memory.find('_', 4) + 1);
    event.memory = report_.names(memory);
    add_cost(op, event);
    if (report_.device.empty()) report_.device = describe_chip(op.architecture);
  }

  CsvRows rows_;
  Report& report_;
  size_t width_ = 0;
  std::map<std::string, size_t> columns_;  // by key
  std::map<std::string, size_t, std::less<>> looked_up_;
  std::map<std::string_view, std::vector<int32_t>> flagged_;
};

// "m:attention" and "c:layer3" each label the ops up to the next signpost of their kind, within a pass.
void apply_labels(std::vector<Event>& events, Scopes& scopes) {
  std::string_view module;
  std::string_view layer;
  ScopeId scope = kNoScope;
  for (Event& event : events) {
    if (event.kind != Event::Kind::Signpost) {
      event.scope = scope;
      continue;
    }
    const std::string_view name = *event.name;
    if (name.starts_with("m:")) module = name.substr(2);
    if (name.starts_with("c:")) layer = name.substr(2);
    if (name == "eager" || name == "eager_end" || name == "trace" || name == "trace_end") module = layer = "";
    scope = module.empty() && layer.empty() ? kNoScope : scopes.add(kRoot, module);
    if (!layer.empty()) scope = scopes.add_below(scope, layer);
  }
}

}  // namespace

void read_tenstorrent(InputFile& source, bool in_file_order, Report& report, Section& section) {
  TenstorrentReader reader(source, report);
  std::vector<Event> events;
  std::vector<double> host_times;
  while (reader.next()) {
    // As in a spreadsheet, where the header is row 1.
    events.push_back(reader.event(static_cast<int32_t>(section.events.size() + events.size() + 2)));
    host_times.push_back(reader.host_time());
    in_file_order |= reader.is_replayed() || host_times.back() == 0;
  }
  if (events.empty()) source.fail("the file has a header and no rows");
  reader.add_warnings(source.path());

  std::vector<size_t> order(events.size());
  std::iota(order.begin(), order.end(), 0);
  if (!in_file_order) {
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return host_times[a] < host_times[b]; });
  }
  int32_t first_device = 0;
  for (const Event& event : section.events) first_device = std::max(first_device, event.device + 1);
  std::vector<Event> ordered;
  ordered.reserve(events.size());
  for (const size_t i : order) ordered.emplace_back(events[i]).device += first_device;
  apply_labels(ordered, report.scopes);
  section.events.insert(section.events.end(), ordered.begin(), ordered.end());
}

void merge_devices(Section& section) {
  std::vector<Event>& events = section.events;
  std::map<int32_t, std::deque<size_t>> waiting;  // by device
  for (size_t i = 0; i < events.size(); ++i) {
    if (events[i].on_device()) waiting[events[i].device].push_back(i);
  }
  std::vector<bool> merged_away(events.size());
  while (!waiting.empty()) {
    const size_t place = waiting.begin()->second.front();
    const Event first = events[place];
    Event longest = first;
    double sum = 0;
    double timed = 0;
    for (auto queue = waiting.begin(); queue != waiting.end();) {
      const size_t i = queue->second.front();
      if (events[i].name == first.name) {
        if (events[i].duration > longest.duration) longest = events[i];
        sum += events[i].duration;
        timed += events[i].duration > 0;
        merged_away[i] = i != place;
        queue->second.pop_front();
      }
      queue = queue->second.empty() ? waiting.erase(queue) : std::next(queue);
    }
    if (has_any(lowered(*first.name), {"allgather", "reducescatter", "allreduce"})) {
      events[place].duration = sum / std::max(timed, 1.0);
    } else {
      events[place] = longest;
    }
    events[place].device = 0;
  }
  size_t kept = 0;
  for (size_t i = 0; i < events.size(); ++i) {
    if (!merged_away[i]) events[kept++] = events[i];
  }
  events.resize(kept);
}

}  // namespace respool::report
