#include "report/io/json_mending.h"

#include <algorithm>

#include "base/names.h"
#include "report/io/text.h"

namespace respool::report {
namespace {

std::string_view next_member(std::string_view text) {
  const size_t comma = text.find(',');
  const size_t next = comma == std::string_view::npos ? comma : text.find_first_not_of(" \t\r\n", comma + 1);
  return text.substr(std::min(next, text.size()));
}

}  // namespace

std::optional<MendedStart> with_escaped_name(std::string_view text) {
  constexpr std::string_view kKey = R"("name": ")";
  const size_t key = text.find(kKey);
  if (key == std::string_view::npos || key > text.find('}') || !has_any(text.substr(0, key), {R"("ph")"})) {
    return std::nullopt;
  }
  // A name has no line break, and "pid" and "tid" follow it.
  const size_t begin = key + kKey.size();
  const size_t line_end = text.find('\n', begin);
  for (size_t end = text.find("\",", begin); end < line_end; end = text.find("\",", end + 1)) {
    const std::string_view rest = next_member(text.substr(end));
    if (!rest.starts_with(R"("pid":)") || !next_member(rest).starts_with(R"("tid":)")) continue;
    return MendedStart{std::string(text.substr(0, begin - 1)) + for_json(text.substr(begin, end - begin)), end + 1};
  }
  return std::nullopt;
}

std::optional<MendedStart> with_escaped_metadata(std::string_view text) {
  const size_t line_end = text.find('\n');
  if (line_end == std::string_view::npos) return std::nullopt;
  const size_t comma = text.find_last_not_of(" \t\r\n", line_end);
  if (comma == std::string_view::npos || text[comma] != ',') return std::nullopt;
  std::string value(text.substr(0, comma));
  const size_t last_quote = value.rfind('"');
  size_t at = value.find("/\"");
  if (at == std::string::npos) return std::nullopt;
  for (; at < last_quote - 1; at = value.find("/\"", at)) value[at] = '\\';
  return MendedStart{std::move(value), comma};
}

std::string without_bare_words(std::string_view event) {
  std::string mended;
  bool quoted = false;
  for (size_t at = 0; at < event.size();) {
    size_t size = quoted && event[at] == '\\' ? 2 : 1;
    if (event[at] == '"') {
      quoted = !quoted;
    } else if (!quoted) {
      size = std::max<size_t>(std::min(event.find_first_of("\"[]{},: \t\r\n", at), event.size()) - at, 1);
    }
    const std::string_view word = event.substr(at, size);
    mended += is_one_of(word, {"inf", "-inf", "nan", "-nan", "NaN", "Infinity", "-Infinity", "N/A"}) ? "null" : word;
    at += size;
  }
  return mended;
}

}  // namespace respool::report
