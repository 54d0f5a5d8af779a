#pragma once

#include <cstdint>

namespace respool::stream {

// Whole pages of host memory, which take no room until they are written.
class Pages {
 public:
  // Throws std::bad_alloc.
  explicit Pages(int64_t bytes);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  char* data() const { return data_; }
  int64_t size() const { return size_; }

  // Gives the memory from the page boundary `first` on back to the system. It then reads as zeros.
  void discard(int64_t first = 0);
  // Lets only the pages below the boundary `end` be touched.
  void limit_access(int64_t end);

  static int64_t page_size();

 private:
  int64_t size_;
  char* data_;
};

}  // namespace respool::stream
