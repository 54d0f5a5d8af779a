#pragma once

#include <functional>
#include <string>

#include "report/io/input_file.h"

namespace respool::report {

// An entry of torch's structured trace log: a line with a time and JSON, and the indented lines below it.
struct LogRecord {
  double time = 0;  // microseconds into the year
  std::string process;
  std::string kind;  // the first key of its metadata
  std::string metadata;
  std::string payload;
};

// False if the file does not start as such a log does.
bool starts_as_compile_log(InputFile& source);

// `visit` may throw BadValue. Returns false if the file ends inside a record, which is then left out.
bool read_records(InputFile& source, const std::function<void(LogRecord&)>& visit);

}  // namespace respool::report
