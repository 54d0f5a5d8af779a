#include "weights/stored_tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>

#include "weights/error.h"

namespace respool::weights {

static_assert(std::endian::native == std::endian::little, "checkpoints are little-endian, and are read as they lie");

void StoredTensor::read(uint64_t first, uint64_t count, char* to) const {
  const uint64_t run = cut ? cut->run : bytes;
  try {
    for (uint64_t done = 0, step = 0; done < count; done += step) {
      const uint64_t at = first + done;
      const uint64_t from = offset + (cut ? at / run * cut->stride + at % run : at);
      step = cut ? std::min(count - done, run - at % run) : count;
      if (memory) {
        std::memcpy(to + done, memory + from, step);
      } else {
        file->read(from, step, to + done);
      }
    }
  } catch (const Error& error) {
    fail(error.what());
  }
}

std::string StoredTensor::layout() const { return fmt::format("{} [{}]", type->name, fmt::join(shape, ", ")); }

uint64_t StoredTensor::bytes_needed() const {
  // Without the zeros, so that no product of some of the sizes overflows later.
  int64_t values = 1;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(values, std::max<int64_t>(size, 1), &values)) fail(layout() + " is too large");
  }
  int64_t bits = 0;
  if (__builtin_mul_overflow(values / type->block, type->bits, &bits)) fail(layout() + " is too large");
  if (std::count(shape.begin(), shape.end(), 0) > 0) return 0;
  if (values % type->block != 0) fail(fmt::format("{} does not fill whole blocks of {}", layout(), type->block));
  if (bits % 8 != 0) fail(layout() + " does not fill whole bytes");
  return bits / 8;
}

StoredTensor StoredTensor::narrowed(size_t axis, int64_t start, int64_t length) const {
  if (cut || axis >= shape.size() || start < 0 || length < 0 || length > shape[axis] - start) {
    fail(fmt::format("{} has no part of {} from {} on in dimension {}", layout(), length, start, axis));
  }
  StoredTensor part = *this;
  part.file_shape.clear();
  const auto bytes_of = [&](int64_t count) {
    part.shape.assign(shape.begin() + static_cast<ptrdiff_t>(axis), shape.end());
    part.shape[0] = count;
    return part.bytes_needed();
  };
  part.offset += bytes_of(start);
  part.cut = Cut{axis, start, bytes_of(length), bytes_of(shape[axis])};
  part.shape = shape;
  part.shape[axis] = length;
  part.bytes = part.bytes_needed();
  return part;
}

void StoredTensor::fail(std::string_view cause) const {
  const std::string renaming = name_in_file() == name ? "" : fmt::format(" (read as {})", name);
  file->fail(fmt::format("tensor {}{}: {}", name_in_file(), renaming, cause));
}

bool same_contents(const StoredTensor& a, const StoredTensor& b) {
  if (a.type != b.type || a.shape != b.shape) return false;
  const uint64_t step = std::min<uint64_t>(a.bytes, 1 << 18);
  std::vector<char> left(step);
  std::vector<char> right(step);
  for (uint64_t first = 0; first < a.bytes; first += step) {
    const uint64_t count = std::min(step, a.bytes - first);
    a.read(first, count, left.data());
    b.read(first, count, right.data());
    if (std::memcmp(left.data(), right.data(), count) != 0) return false;
  }
  return true;
}

std::optional<std::vector<int64_t>> shape_in_bytes(const ElementType& type, std::vector<int64_t> shape) {
  if (shape.empty() || shape.back() % type.block != 0) return std::nullopt;
  shape.back() = shape.back() / type.block * type.bits / 8;
  return shape;
}

void check_tiling(const File& file, std::vector<StoredTensor>& tensors, uint64_t start, uint64_t alignment) {
  std::stable_sort(tensors.begin(), tensors.end(), [](const StoredTensor& a, const StoredTensor& b) {
    return std::tie(a.offset, a.bytes) < std::tie(b.offset, b.bytes);
  });
  uint64_t end = start;
  std::string_view previous;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset < end) tensor.fail(fmt::format("its offsets overlap those of {}", previous));
    if (tensor.offset - end >= alignment) {
      tensor.fail(fmt::format("the {} bytes before it belong to no tensor", tensor.offset - end));
    }
    end = tensor.offset + tensor.bytes;
    if (end > file.size()) {
      tensor.fail(fmt::format("the file is truncated: it has {} bytes, and the tensor ends at {}", file.size(), end));
    }
    previous = tensor.name;
  }
  if (file.size() < end + alignment) return;
  const std::string cause = fmt::format("the last {} bytes of the file belong to no tensor", file.size() - end);
  if (tensors.empty()) file.fail(cause);
  tensors.back().fail(cause);
}

}  // namespace respool::weights
