#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <memory>
#include <string>

namespace respool::weights {

// A file held open, which any number of threads may read. Reading is safer than mapping, which turns a
// truncation into SIGBUS, and lets a later write to the file change a loaded model.
class File {
 public:
  explicit File(std::string path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  uint64_t size() const { return opened_.st_size; }

  // These throw an Error that gives only the cause, so that the caller can say what was being read.
  void read(uint64_t offset, uint64_t bytes, char* to) const;
  std::string read(uint64_t offset, uint64_t bytes) const;
  void check_unchanged() const;

  // All of it, privately: a write to the mapping does not reach the file.
  std::shared_ptr<char> map() const;

 private:
  std::string path_;
  int descriptor_;
  struct stat opened_ {};
};

}  // namespace respool::weights
