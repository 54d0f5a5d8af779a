#include "report/io/document.h"

#include <algorithm>

#include "report/io/text.h"

namespace respool::report {

std::string Document::escaped(std::string_view text) const {
  return markdown_ ? for_markdown(text) : for_terminal(text);
}

void Document::title(std::string_view text) { text_ += (markdown_ ? "# " : "") + escaped(text) + "\n"; }

void Document::heading(std::string_view text) { text_ += (markdown_ ? "\n## " : "\n") + escaped(text) + "\n"; }

void Document::items(const std::vector<std::string>& lines) {
  if (!lines.empty()) text_ += '\n';
  for (const std::string& line : lines) text_ += "- " + escaped(line) + "\n";
}

void Document::table(const Table& table) {
  if (table.rows.empty()) return;
  std::vector<std::vector<std::string>> lines(1);
  for (const std::string& cell : table.header) lines[0].push_back(escaped(cell));
  std::vector<size_t> widths(table.header.size());
  for (const Table::Row& row : table.rows) {
    std::vector<std::string>& line = lines.emplace_back(widths.size());
    for (int level = 0; level < row.indent; ++level) line[0] += markdown_ ? "&emsp;" : "  ";
    for (size_t column = 0; column < row.cells.size(); ++column) {
      line[column] += escaped(row.cells[column]);
      if (!line[column].empty())
        widths[column] = std::max({widths[column], width_of(line[column]), width_of(lines[0][column])});
    }
  }
  if (markdown_) {
    std::vector<std::string> rule;
    for (const char side : table.alignment) rule.emplace_back(side == 'r' ? "---:" : "---");
    lines.insert(lines.begin() + 1, rule);
  }
  text_ += '\n';
  for (const std::vector<std::string>& line : lines) {
    for (size_t column = 0; column < widths.size(); ++column) {
      if (widths[column] == 0) continue;
      if (markdown_) {
        text_ += "| " + line[column] + " ";
        continue;
      }
      const std::string padding(widths[column] - width_of(line[column]), ' ');
      text_ += (table.alignment[column] == 'r' ? padding + line[column] : line[column] + padding) + "  ";
    }
    text_.erase(text_.find_last_not_of(' ') + 1);
    text_ += markdown_ ? " |\n" : "\n";
  }
}

}  // namespace respool::report
