#include "report/io/input_file.h"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "report/io/error.h"

namespace respool::report {
namespace {

constexpr unsigned kPiece = 256 << 10;

// Compilers turn a loop of fixed length over bytes into vector code.
int64_t count_lines(std::string_view text) {
  constexpr size_t kBlock = 128;
  int64_t count = 0;
  for (; text.size() >= kBlock; text.remove_prefix(kBlock)) {
    uint8_t in_block = 0;
    for (size_t i = 0; i < kBlock; ++i) in_block += text[i] == '\n';
    count += in_block;
  }
  return count + std::count(text.begin(), text.end(), '\n');
}

}  // namespace

InputFile::InputFile(std::string path) : path_(std::move(path)), file_(gzopen(path_.c_str(), "rbe")) {
  if (!file_) throw Error(fmt::format("{}: cannot be opened: {}", path_, std::strerror(errno)));
}

InputFile::~InputFile() { gzclose(file_); }

bool InputFile::more() {
  if (end_ - begin_ > kLargestRecord) fail("a value or a row is longer than the limit of 16 MiB");
  std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
  end_ -= begin_;
  begin_ = 0;
  if (buffer_.size() < end_ + kPiece) buffer_.resize(end_ + kPiece);
  const int count = gzread(file_, buffer_.data() + end_, kPiece);
  int status = Z_OK;
  gzerror(file_, &status);
  is_cut_short_ |= status == Z_BUF_ERROR;  // newer versions of zlib forget this at the next read
  if (count > 0) {
    end_ += count;
    return true;
  }
  if (status == Z_ERRNO) throw Error(fmt::format("{}: cannot be read: {}", path_, std::strerror(errno)));
  if (is_cut_short_) fail("the gzip data is cut short", end_);
  if (status != Z_OK) fail("the gzip data is damaged", end_);
  return false;
}

void InputFile::skip(size_t bytes) {
  line_ += count_lines(window().substr(0, bytes));
  begin_ += bytes;
}

void InputFile::fail(std::string_view problem, size_t offset) const {
  throw Error(fmt::format("{}:{}: {}", path_, line_ + count_lines(window().substr(0, offset)), problem));
}

}  // namespace respool::report
