#include "weights/descriptor.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <climits>

namespace respool::weights {
namespace {

// Left to the program, and to the threads that open a file for each read.
constexpr rlim_t kSpareDescriptors = 64;

// A copy whose number is beyond the soft limit, or -1. The limit binds only while a descriptor is made, so it is put
// back at once, and the copy takes none of the numbers that the program can use.
int copy_beyond(int descriptor, const rlimit& limit) {
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (limit.rlim_cur >= limit.rlim_max || limit.rlim_cur > INT_MAX || setrlimit(RLIMIT_NOFILE, &raised) != 0) return -1;
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, static_cast<int>(limit.rlim_cur));
  setrlimit(RLIMIT_NOFILE, &limit);
  return copy;
}

}  // namespace

// Without O_NONBLOCK, opening a pipe would wait for a writer. It means nothing for a regular file.
Descriptor::Descriptor(const std::string& path) : number_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor Descriptor::lasting() && {
  // A new descriptor has the lowest free number, which thus tells how many are in use.
  const auto in_use = static_cast<rlim_t>(number_);
  Descriptor original = std::move(*this);
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || in_use + kSpareDescriptors < limit.rlim_cur / 2) return original;
  Descriptor copy;
  // One thread at a time, or a second one could put back the raised limit. No lock, which a fork could leave held.
  static std::atomic_flag is_raising;
  if (!is_raising.test_and_set()) {
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) copy.number_ = copy_beyond(original.number_, limit);
    is_raising.clear();
  }
  if (!copy && in_use + kSpareDescriptors < limit.rlim_cur) return original;
  return copy;
}

}  // namespace respool::weights
