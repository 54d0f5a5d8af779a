#include "report/compile/records.h"

#include <fmt/format.h>

#include <array>
#include <cstdio>
#include <optional>
#include <utility>

#include "report/io/error.h"
#include "report/io/json_stream.h"

namespace respool::report {
namespace {

constexpr size_t kLargestPayload = 512 << 20;

// V0131 23:59:59.123456 4711 torch/_dynamo/utils.py:12] {"kind": ...
std::optional<LogRecord> record_at(std::string_view line) {
  constexpr std::array kDaysBefore = {0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335};
  constexpr std::string_view kOpening = "] {\"";
  const size_t json = line.find(kOpening);
  if (json == std::string_view::npos) return std::nullopt;
  const std::string prefix(line.substr(0, std::min<size_t>(json, 64)));
  int month = 0, day = 0, hour = 0, minute = 0, second = 0, micro = 0, process = 0;
  if (std::sscanf(prefix.c_str(), "V%2d%2d %2d:%2d:%2d.%6d %9d", &month, &day, &hour, &minute, &second, &micro,
                  &process) != 7 ||
      month < 1 || month > 12) {
    return std::nullopt;
  }
  const std::string_view keys = line.substr(json + kOpening.size());
  return LogRecord{((((kDaysBefore[month - 1] + day) * 24.0 + hour) * 60 + minute) * 60 + second) * 1e6 + micro,
                   std::to_string(process), std::string(keys.substr(0, keys.find('"'))),
                   std::string(line.substr(json + 2))};
}

// False at the end of the file, where `line` is what follows the last line break.
bool next_line(InputFile& source, std::string& line) {
  line.clear();
  do {
    const std::string_view text = source.window();
    const size_t end = text.find('\n');
    if (line.size() > kLargestPayload) source.fail("a line is longer than the limit of 512 MiB");
    line += text.substr(0, end);
    source.skip(end == std::string_view::npos ? text.size() : end + 1);
    if (end != std::string_view::npos) return true;
  } while (source.more());
  return false;
}

}  // namespace

bool starts_as_compile_log(InputFile& source) {
  if (source.window().empty()) source.more();
  if (source.window().starts_with("\xef\xbb\xbf")) source.skip(3);
  const std::string_view text =
      source.window().substr(std::min(source.window().find_first_not_of("\r\n"), source.window().size()));
  return record_at(text.substr(0, text.find('\n'))).has_value();
}

bool read_records(InputFile& source, const std::function<void(LogRecord&)>& visit) {
  if (!starts_as_compile_log(source))
    source.fail("this is not a log that TORCH_TRACE or respool.inspect_compile wrote");
  std::optional<LogRecord> record;
  int64_t record_line = 0;
  const auto deliver = [&] {
    try {
      if (record && !record->payload.empty()) record->payload.pop_back();
      if (record) visit(*record);
    } catch (const BadValue& bad) {
      throw Error(fmt::format("{}:{}: {}", source.path(), record_line, bad.problem));
    }
  };
  bool is_crlf = false;
  size_t blanks = 0;  // an editor may have taken the tab from an empty line of a payload
  for (std::string line;;) {
    const int64_t number = source.line();
    const bool is_whole = next_line(source, line);
    if (line.ends_with('\r') && (is_crlf || line[0] != '\t')) {
      is_crlf = true;
      line.pop_back();
    }
    if (line.starts_with('\t')) {
      if (!is_whole && !line.ends_with('}')) return false;
      if (record->payload.size() > kLargestPayload) source.fail("a record is longer than the limit of 512 MiB");
      record->payload.append(std::exchange(blanks, 0), '\n').append(line, 1) += '\n';
    } else if (line.find_first_not_of(' ') == std::string::npos) {
      ++blanks;
    } else {
      deliver();
      if (line.find('\r') != std::string::npos) {
        throw Error(fmt::format("{}:{}: its lines end in CR alone. Save it with LF or CRLF", source.path(), number));
      }
      record = record_at(line);
      if (!is_whole && (!record || !line.ends_with('}') || line.find("\"has_payload\"") != std::string::npos))
        return false;
      if (!record)
        throw Error(fmt::format("{}:{}: expected a record of torch's trace log, or a line that starts with a tab",
                                source.path(), number));
      record_line = number;
      blanks = 0;
    }
    if (!is_whole) break;
  }
  deliver();
  return true;
}

}  // namespace respool::report
