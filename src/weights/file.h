#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <memory>
#include <string>

#include "weights/descriptor.h"

namespace respool::weights {

// A file that any number of threads may read. Reading is safer than mapping, which turns a truncation into SIGBUS, and
// lets a later write to the file change a loaded model.
class File {
 public:
  explicit File(std::string path);

  const std::string& path() const { return path_; }
  uint64_t size() const { return opened_.st_size; }
  // Whether the file stays open, and so can be read after it is deleted or renamed. Beyond the limit on open files it
  // is opened again for each read, which fails unless the path still leads to the same file.
  bool is_held() const { return static_cast<bool>(held_); }

  // Fails if the file has changed. Its Error gives only the cause, so that the caller can say what was read.
  void read(uint64_t offset, uint64_t bytes, char* to) const;

  // For headers. Its Error names the file.
  std::string text(uint64_t offset, uint64_t bytes) const;
  // For a reader that has opened the path by itself. Fails unless that still leads to this file, unchanged.
  void check_path() const;
  // Throws an Error that names the file.
  [[noreturn]] void fail(std::string_view cause) const;

  // Advice to the system's cache: these bytes will be read soon, or not again.
  void expect(uint64_t offset, uint64_t bytes) const;
  void forget(uint64_t offset, uint64_t bytes) const;

  // Maps the whole file privately: a write to the mapping does not reach the file.
  std::shared_ptr<char> map() const;

 private:
  Descriptor reopen() const;
  void check_unchanged(const Descriptor& descriptor) const;

  std::string path_;
  std::string absolute_path_;  // the program may change its directory
  Descriptor held_;
  struct stat opened_ {};
};

}  // namespace respool::weights
