#include "weights/file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <thread>

#include "weights/error.h"

namespace respool::weights {
namespace {

// Under a very low limit on open files, the threads that read must wait for each other's descriptors.
constexpr int kMaxWaits = 5000;
constexpr std::chrono::milliseconds kWait{1};

std::string last_error() { return std::generic_category().message(errno); }

bool same_time(const timespec& a, const timespec& b) { return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec; }

}  // namespace

File::File(std::string path) : path_(std::move(path)) {
  Descriptor descriptor(path_);
  if (!descriptor) throw Error(fmt::format("{}: it cannot be opened: {}", path_, last_error()));
  if (fstat(descriptor.number(), &opened_) != 0 || !S_ISREG(opened_.st_mode)) {
    throw Error(fmt::format("{}: it is not a regular file", path_));
  }
  held_ = std::move(descriptor).lasting();
  if (!held_) absolute_path_ = std::filesystem::absolute(path_);
}

Descriptor File::reopen() const {
  Descriptor descriptor(absolute_path_);
  for (int waits = 0; !descriptor && errno == EMFILE && waits < kMaxWaits; ++waits) {
    std::this_thread::sleep_for(kWait);
    descriptor = Descriptor(absolute_path_);
  }
  if (descriptor) return descriptor;
  throw Error("the file could not stay open under the limit on open files, and cannot be opened again: " +
              last_error());
}

void File::read(uint64_t offset, uint64_t bytes, char* to) const {
  const Descriptor again = held_ ? Descriptor() : reopen();
  const Descriptor& descriptor = held_ ? held_ : again;
  for (uint64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor.number(), to + done, bytes - done, static_cast<off_t>(offset + done));
    if (count == 0) {
      check_unchanged(descriptor);
      throw Error("the file ends before its size says");
    }
    if (count < 0 && errno != EINTR) throw Error("reading failed: " + last_error());
    if (count > 0) done += count;
  }
  check_unchanged(descriptor);
}

std::string File::text(uint64_t offset, uint64_t bytes) const {
  std::string text(bytes, '\0');
  try {
    read(offset, bytes, text.data());
  } catch (const Error& error) {
    fail(error.what());
  }
  return text;
}

void File::expect(uint64_t offset, uint64_t bytes) const {
  constexpr uint64_t kStep = 128 << 10;  // Linux reads no more than the disk's own window for one piece of advice
  for (uint64_t done = 0; held_ && done < bytes; done += kStep)
    posix_fadvise(held_.number(), static_cast<off_t>(offset + done), static_cast<off_t>(std::min(kStep, bytes - done)),
                  POSIX_FADV_WILLNEED);
}

void File::forget(uint64_t offset, uint64_t bytes) const {
  if (held_) posix_fadvise(held_.number(), static_cast<off_t>(offset), static_cast<off_t>(bytes), POSIX_FADV_DONTNEED);
}

void File::check_path() const {
  struct stat now {};
  if (stat(path_.c_str(), &now) != 0 || now.st_dev != opened_.st_dev || now.st_ino != opened_.st_ino ||
      now.st_size != opened_.st_size || !same_time(now.st_mtim, opened_.st_mtim)) {
    fail("the file was changed after it was opened");
  }
}

void File::fail(std::string_view cause) const { throw Error(fmt::format("{}: {}", path_, cause)); }

std::shared_ptr<char> File::map() const {
  try {
    const Descriptor again = held_ ? Descriptor() : reopen();
    const Descriptor& descriptor = held_ ? held_ : again;
    check_unchanged(descriptor);
    void* start = mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor.number(), 0);
    if (start == MAP_FAILED) throw Error(last_error());
    return {static_cast<char*>(start), [bytes = size()](char* address) { munmap(address, bytes); }};
  } catch (const Error& error) {
    throw Error(fmt::format("{}: it cannot be mapped: {}", path_, error.what()));
  }
}

void File::check_unchanged(const Descriptor& descriptor) const {
  struct stat now {};
  if (fstat(descriptor.number(), &now) != 0) throw Error("reading failed: " + last_error());
  if (!held_ && (now.st_dev != opened_.st_dev || now.st_ino != opened_.st_ino)) {
    throw Error("the file could not stay open under the limit on open files, and was replaced");
  }
  if (now.st_size < opened_.st_size) throw Error("the file was truncated after it was opened");
  // Once a file is closed, a new one can get its inode's number, and be given its mtime.
  const bool is_another = !held_ && !same_time(now.st_ctim, opened_.st_ctim);
  if (now.st_size != opened_.st_size || !same_time(now.st_mtim, opened_.st_mtim) || is_another) {
    throw Error("the file was changed after it was opened");
  }
}

}  // namespace respool::weights
