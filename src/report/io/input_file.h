#pragma once

#include <cstdint>
#include <string>
#include <string_view>

struct gzFile_s;

namespace respool::report {

// A window that moves through a file, which may be gzipped or a pipe.
class InputFile {
 public:
  static constexpr size_t kLargestRecord = 16 << 20;  // a JSON value that is read whole, or a CSV row

  explicit InputFile(std::string path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  std::string_view window() const { return std::string_view(buffer_).substr(begin_, end_ - begin_); }
  // Widens the window, and moves it in memory. False at the end of the file.
  bool more();
  void skip(size_t bytes);

  const std::string& path() const { return path_; }
  // The line on which the window starts.
  int64_t line() const { return line_; }
  // Throws an Error about the byte at `offset` in the window.
  [[noreturn]] void fail(std::string_view problem, size_t offset = 0) const;

 private:
  std::string path_;
  gzFile_s* file_;
  std::string buffer_;
  size_t begin_ = 0;
  size_t end_ = 0;
  int64_t line_ = 1;
  bool is_cut_short_ = false;
};

}  // namespace respool::report
