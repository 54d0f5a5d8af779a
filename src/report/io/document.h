#pragma once

#include <string>
#include <vector>

// Headings, lines and tables, for a terminal or as Markdown.
namespace respool::report {

struct Table {
  struct Row {
    std::vector<std::string> cells;
    int indent = 0;
  };
  std::vector<std::string> header;
  std::string alignment;  // 'l' or 'r' for each column
  std::vector<Row> rows;
};

class Document {
 public:
  explicit Document(bool markdown) : markdown_(markdown) {}

  void title(std::string_view text);
  void heading(std::string_view text);
  void items(const std::vector<std::string>& lines);
  // Columns without any content are left out.
  void table(const Table& table);

  std::string take() { return std::move(text_); }

 private:
  std::string escaped(std::string_view text) const;

  bool markdown_;
  std::string text_;
};

}  // namespace respool::report
