#include "stream/codec.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

namespace respool::stream {
namespace {

constexpr std::array kCodeWidths{0, 3, 4, 6};  // the last is for float16, whose symbols have three bits of mantissa
constexpr int kGroup = 8;                      // values, whose codes fill whole bytes
constexpr int64_t kCodesStart = kChunkHeader + kChunkValues;

uint8_t symbol_of(uint16_t value) { return static_cast<uint8_t>(value >> 7); }
int64_t escapes_start(int width) { return kCodesStart + kChunkValues / kGroup * width; }

// Writes the header, from a sample of the values.
void choose_codes(std::span<const uint16_t, kChunkValues> values, uint8_t* header) {
  constexpr int64_t kStep = 7;  // odd, so that it meets every column
  std::array<int, 256> counts{};
  for (int64_t i = 0; i < kChunkValues; i += kStep) ++counts[symbol_of(values[i])];
  std::array<uint8_t, 256> commonest{};
  std::iota(commonest.begin(), commonest.end(), 0);
  const auto unseen =
      std::partition(commonest.begin(), commonest.end(), [&](uint8_t symbol) { return counts[symbol] > 0; });
  std::sort(commonest.begin(), unseen, [&](uint8_t a, uint8_t b) { return counts[a] > counts[b]; });
  const auto bits = [&](int width) {
    int64_t escaped = 0;
    for (auto symbol = commonest.begin() + (1 << width) - 1; symbol < unseen; ++symbol) escaped += counts[*symbol];
    return width * kChunkValues + 8 * kStep * escaped;
  };
  header[0] = std::ranges::min(kCodeWidths, {}, bits);
  std::copy_n(commonest.begin(), kChunkHeader - 1, header + 1);
}

// The size, or 0 if that would be too large.
template <int kWidth>
int64_t write_codes(std::span<const uint16_t, kChunkValues> values, uint8_t* chunk) {
  std::array<uint8_t, 256> code_of{};
  for (int code = 1; code < 1 << kWidth; ++code) code_of[chunk[code]] = code;
  uint8_t* codes = chunk + kCodesStart;
  uint8_t* escape = chunk + escapes_start(kWidth);
  for (int64_t first = 0; first < kChunkValues; first += kGroup, codes += kWidth) {
    if (escape + kGroup > chunk + kLargestChunk) return 0;
    uint64_t group = 0;
    for (int i = 0; i < kGroup; ++i) {
      const uint8_t symbol = symbol_of(values[first + i]);
      const uint64_t code = code_of[symbol];
      group |= code << (i * kWidth);
      *escape = symbol;
      escape += code == 0;
    }
    std::memcpy(codes, &group, kWidth);
  }
  while ((escape - chunk) % 16 != 0) *escape++ = 0;
  return escape - chunk;
}

template <int kWidth>
bool read_codes(const uint8_t* chunk, const uint8_t* end, std::span<uint16_t, kChunkValues> values) {
  if (end - chunk < escapes_start(kWidth)) return false;
  const uint8_t* codes = chunk + kCodesStart;
  const uint8_t* escape = chunk + escapes_start(kWidth);
  for (int64_t first = 0; first < kChunkValues; first += kGroup, codes += kWidth) {
    uint64_t group = 0;
    std::memcpy(&group, codes, kWidth);
    for (int i = 0; i < kGroup; ++i) {
      const uint64_t code = group >> (i * kWidth) & ((1 << kWidth) - 1);
      if (code == 0 && escape == end) return false;
      const unsigned rest = chunk[kChunkHeader + first + i];
      values[first + i] = (rest & 0x80) << 8 | (code == 0 ? *escape++ : chunk[code]) << 7 | (rest & 0x7f);
    }
  }
  return true;
}

}  // namespace

int64_t encode_chunk(std::span<const uint16_t, kChunkValues> values, char* to) {
  auto* chunk = reinterpret_cast<uint8_t*>(to);
  choose_codes(values, chunk);
  std::ranges::transform(values, chunk + kChunkHeader,
                         [](uint16_t value) { return (value >> 8 & 0x80) | (value & 0x7f); });
  const int64_t bytes = chunk[0] == 3   ? write_codes<3>(values, chunk)
                        : chunk[0] == 4 ? write_codes<4>(values, chunk)
                        : chunk[0] == 6 ? write_codes<6>(values, chunk)
                                        : 0;
  if (bytes > 0) return bytes;
  chunk[0] = 0;
  return write_codes<0>(values, chunk);
}

bool decode_chunk(std::span<const char> chunk, std::span<uint16_t, kChunkValues> values) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(chunk.data());
  const uint8_t* end = bytes + chunk.size();
  switch (chunk.empty() ? -1 : bytes[0]) {
    case 0:
      return read_codes<0>(bytes, end, values);
    case 3:
      return read_codes<3>(bytes, end, values);
    case 4:
      return read_codes<4>(bytes, end, values);
    case 6:
      return read_codes<6>(bytes, end, values);
    default:
      return false;
  }
}

}  // namespace respool::stream
