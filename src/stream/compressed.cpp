#include "stream/compressed.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "stream/codec.h"
#include "stream/link.h"

namespace respool::stream {
namespace {

constexpr double kLargestShareThatPays = 0.92;
constexpr int64_t kReadAtOnce = 8 * kChunkBytes;

}  // namespace

Compressed::Compressed(int64_t raw_bytes)
    : raw_bytes_(raw_bytes), pages_(round_up(raw_bytes, kChunkBytes) / kChunkBytes * kLargestChunk) {}

std::unique_ptr<Compressed> Compressed::of(int64_t bytes, const Read& read, const std::atomic<bool>& stop) {
  std::unique_ptr<Compressed> made(new Compressed(bytes));
  const auto pays = [&](int64_t raw) {
    return static_cast<double>(made->bytes()) <= kLargestShareThatPays * static_cast<double>(raw);
  };
  std::vector<uint16_t> values(kReadAtOnce / 2);
  for (int64_t first = 0; first < bytes; first += kReadAtOnce) {
    if (stop || (first >= bytes / 8 && !pays(first))) return nullptr;
    const int64_t count = std::min(kReadAtOnce, bytes - first);
    read(first, count, reinterpret_cast<char*>(values.data()));
    std::fill(values.begin() + count / 2, values.end(), 0);
    for (int64_t chunk = 0; chunk < count; chunk += kChunkBytes) {
      const auto own = std::span(values).subspan(chunk / 2).first<kChunkValues>();
      made->offsets_.push_back(made->bytes() + encode_chunk(own, made->pages_.data() + made->bytes()));
    }
  }
  made->pages_.discard(std::ssize(made->memory()));
  return pays(bytes) ? std::move(made) : nullptr;
}

std::span<char> Compressed::memory() const {
  return {pages_.data(), static_cast<size_t>(round_up(bytes(), Pages::page_size()))};
}

void Compressed::read(int64_t first, int64_t count, char* to) const {
  std::vector<uint16_t> values(kChunkValues);
  for (const int64_t end = first + count; first < end;) {
    const int64_t chunk = first / kChunkBytes;
    const int64_t taken = std::min((chunk + 1) * kChunkBytes, end) - first;
    if (!decode_chunk({data() + offsets_[chunk], data() + offsets_[chunk + 1]},
                      std::span(values).first<kChunkValues>()))
      throw std::logic_error("a compressed weight has been overwritten");
    std::memcpy(to, reinterpret_cast<const char*>(values.data()) + first % kChunkBytes, taken);
    first += taken;
    to += taken;
  }
}

}  // namespace respool::stream
