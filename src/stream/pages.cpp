#include "stream/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "stream/link.h"

namespace respool::stream {

int64_t Pages::page_size() { return sysconf(_SC_PAGESIZE); }

Pages::Pages(int64_t bytes)
    : size_(round_up(std::max<int64_t>(bytes, 1), page_size())),
      data_(static_cast<char*>(
          mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (data_ == MAP_FAILED) throw std::bad_alloc();
  madvise(data_, size_, MADV_HUGEPAGE);  // they are quicker to fill and to pin; it is only advice
}

Pages::~Pages() { munmap(data_, size_); }

void Pages::discard(int64_t first) { madvise(data_ + first, size_ - first, MADV_DONTNEED); }

void Pages::limit_access(int64_t end) {
  if (mprotect(data_, end, PROT_READ | PROT_WRITE) != 0 || mprotect(data_ + end, size_ - end, PROT_NONE) != 0) {
    throw std::bad_alloc();
  }
}

}  // namespace respool::stream
