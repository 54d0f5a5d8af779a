#include "weights/file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "weights/error.h"

namespace respool::weights {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

// Without O_NONBLOCK, opening a pipe would wait for a writer. It means nothing for a regular file.
File::File(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) throw Error(fmt::format("{}: it cannot be opened: {}", path_, last_error()));
  if (fstat(descriptor_, &opened_) != 0 || !S_ISREG(opened_.st_mode)) {
    close(descriptor_);
    throw Error(fmt::format("{}: it is not a regular file", path_));
  }
}

File::~File() { close(descriptor_); }

void File::read(uint64_t offset, uint64_t bytes, char* to) const {
  for (uint64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, to + done, bytes - done, static_cast<off_t>(offset + done));
    if (count == 0) throw Error("the file was truncated after it was opened");
    if (count < 0 && errno != EINTR) throw Error("reading failed: " + last_error());
    if (count > 0) done += count;
  }
}

std::string File::read(uint64_t offset, uint64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, bytes, text.data());
  return text;
}

std::shared_ptr<char> File::map() const {
  void* start = mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor_, 0);
  if (start == MAP_FAILED) throw Error(fmt::format("{}: it cannot be mapped: {}", path_, last_error()));
  return {static_cast<char*>(start), [bytes = size()](char* address) { munmap(address, bytes); }};
}

void File::check_unchanged() const {
  struct stat now {};
  if (fstat(descriptor_, &now) != 0) throw Error("reading failed: " + last_error());
  if (now.st_size != opened_.st_size || now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
    throw Error("the file was changed after it was opened");
  }
}

}  // namespace respool::weights
