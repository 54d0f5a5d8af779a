#include "report/io/csv_rows.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "report/io/text.h"

namespace respool::report {

size_t CsvRows::find_row_end() {
  bool quoted = false;
  bool may_open = true;  // a quote counts at the start of a cell, and as the second of a pair
  for (size_t at = 0;; ++at) {
    has_line_end_ = at < source_.window().size() || source_.more();
    if (!has_line_end_) {
      if (quoted) fail("the file is cut short: it ends inside a quoted cell");
      return at;
    }
    const char symbol = source_.window()[at];
    if (symbol == '"' && (quoted || may_open)) {
      quoted = !quoted;
      may_open = true;
    } else if (!quoted) {
      if (symbol == '\n' || symbol == '\r') return at;
      may_open = symbol == separator_ || (may_open && symbol == ' ');
    }
  }
}

void CsvRows::split(std::string_view row) {
  cells_.clear();
  unquoted_.clear();
  unquoted_.reserve(row.size());
  for (size_t at = 0; at <= row.size();) {
    while (at < row.size() && row[at] == ' ') ++at;
    const bool quoted = at < row.size() && row[at] == '"';
    const size_t first = unquoted_.size();
    if (quoted) {
      for (++at; at < row.size(); ++at) {
        if (row[at] == '"' && (++at == row.size() || row[at] != '"')) break;
        unquoted_ += row[at];
      }
    }
    const size_t end = std::min(row.find(separator_, at), row.size());
    cells_.push_back(trimmed(quoted ? std::string_view(unquoted_).substr(first) : row.substr(at, end - at)));
    at = end + 1;
  }
}

bool CsvRows::next() {
  do {
    source_.skip(consumed_);
    const size_t end = find_row_end();
    consumed_ = end + has_line_end_;
    if (consumed_ == 0) return false;
    split(source_.window().substr(0, end));
  } while (std::all_of(cells_.begin(), cells_.end(), [](std::string_view cell) { return cell.empty(); }));
  return true;
}

std::optional<double> CsvRows::number(size_t column, std::string_view what) const {
  const std::string_view cell = (*this)[column];
  if (cell.empty() || cell == "-" || lowered(cell) == "nan") return std::nullopt;
  std::string text(cell);
  const size_t mark = text.find_first_of(",.");
  const size_t sign = text[0] == '-';
  if (mark != std::string::npos) {
    if (mark > sign && mark <= sign + 3 && text[sign] != '0' && text.size() == mark + 4) {
      fail(
          fmt::format("{} is {}, which may hold a decimal mark or a thousands separator. Save the file with plain "
                      "whole numbers",
                      what, cell));
    }
    text[mark] = '.';
  }
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !(std::abs(value) < 1e30)) {
    fail(fmt::format("{} is \"{}\": expected a number without thousands separators or units", what,
                     shortened(cell, 40)));
  }
  return value;
}

}  // namespace respool::report
