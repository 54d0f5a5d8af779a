#pragma once

#include <optional>
#include <vector>

#include "report/io/input_file.h"

namespace respool::report {

// The rows of a CSV file, one at a time.
class CsvRows {
 public:
  CsvRows(InputFile& source, char separator) : source_(source), separator_(separator) {}

  // Moves to the next row that is not empty. False at the end of the file.
  bool next();

  size_t size() const { return cells_.size(); }
  // Without the space around it. Empty for a column that the row does not have.
  std::string_view operator[](size_t column) const { return column < size() ? cells_[column] : std::string_view(); }
  // Nothing for an empty cell. It may have a decimal comma.
  std::optional<double> number(size_t column, std::string_view what) const;
  bool has_line_end() const { return has_line_end_; }

  [[noreturn]] void fail(std::string_view problem) const { source_.fail(problem); }

 private:
  size_t find_row_end();
  void split(std::string_view row);

  InputFile& source_;
  char separator_;
  size_t consumed_ = 0;  // by the present row
  bool has_line_end_ = false;
  std::string unquoted_;
  std::vector<std::string_view> cells_;
};

}  // namespace respool::report
