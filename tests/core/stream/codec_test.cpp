#include "stream/codec.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <random>

#include "cuda/kernel_cache.h"
#include "cuda/nvrtc.h"
#include "stream/cuda_decoder.h"

namespace respool::stream {
namespace {

using Halves = std::vector<uint16_t>;

Halves normal_bfloat16(size_t count) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  std::normal_distribution<float> normal(0, 0.02F);
  Halves values(count);
  for (uint16_t& value : values) value = std::bit_cast<uint32_t>(normal(random)) >> 16;
  return values;
}

// The width of its codes and its size.
std::pair<int, int64_t> round_trip(const Halves& values) {
  std::vector<char> chunk(kLargestChunk);
  chunk.resize(encode_chunk(std::span(values).first<kChunkValues>(), chunk.data()));
  Halves decoded(kChunkValues);
  EXPECT_TRUE(decode_chunk(chunk, std::span(decoded).first<kChunkValues>()));
  EXPECT_EQ(decoded, values);
  EXPECT_FALSE(decode_chunk(std::span(chunk).first(chunk.size() - 16), std::span(decoded).first<kChunkValues>()));
  return {chunk[0], std::ssize(chunk)};
}

std::unique_ptr<Compressed> compress(const Halves& values, bool stop = false) {
  const auto read = [&](int64_t first, int64_t count, char* to) { std::memcpy(to, &values[first / 2], count); };
  return Compressed::of(2 * std::ssize(values), read, stop);
}

TEST(Codec, EveryValueSurvivesEachWidthAsACodeAndAsAnEscape) {
  for (const auto& [symbols, width] : {std::pair{7, 3}, {15, 4}, {60, 6}, {256, 0}}) {
    for (unsigned first = 0; first < 1 << 16; first += 256) {
      for (const unsigned common : {first >> 7, (first >> 7) + 128}) {
        Halves values(kChunkValues);
        for (unsigned i = 0; i < kChunkValues; ++i) values[i] = (common + i / 7 % symbols) % 256 << 7;
        std::iota(values.begin(), values.begin() + 256, first);
        ASSERT_EQ(round_trip(values).first, width);
      }
    }
  }
}

TEST(Codec, NoiseAndValuesThatMisleadTheSampleCostUnderOnePercent) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  Halves values(kChunkValues);
  std::ranges::generate(values, random);
  EXPECT_LE(round_trip(values).second, kChunkBytes * 101 / 100);
  for (size_t i = 0; i < values.size(); i += 7) values[i] = 0;
  EXPECT_LE(round_trip(values).second, kChunkBytes * 101 / 100);
  values.resize(40 * kChunkValues);
  std::ranges::generate(values, random);
  EXPECT_EQ(compress(values), nullptr);
}

TEST(Codec, AWeightShrinksAndAnyRangeOfItCanBeRead) {
  const Halves values = normal_bfloat16(50 * kChunkValues + 123);
  const std::unique_ptr<Compressed> compressed = compress(values);
  EXPECT_LT(compressed->bytes(), compressed->raw_bytes() * 72 / 100);
  for (const auto& [first, end] : {std::pair<int64_t, int64_t>{0, compressed->raw_bytes()}, {3, 4}, {32767, 99999}}) {
    std::vector<char> bytes(end - first);
    compressed->read(first, end - first, bytes.data());
    EXPECT_EQ(std::memcmp(bytes.data(), reinterpret_cast<const char*>(values.data()) + first, bytes.size()), 0);
  }
  EXPECT_EQ(compress(values, true), nullptr);
}

TEST(Codec, TheKernelCompilesForEveryArchitecture) {
  try {
    cuda::compiler_version();
  } catch (const cuda::Error& error) {
    GTEST_SKIP() << "no NVRTC on the library path: " << error.what();
  }
  for (const int architecture : {75, 80, 89, 90, 120}) {
    EXPECT_THAT(cuda::build_cubins({std::string(cuda_decoder_source())}, architecture, DiskCache(""))[0],
                ::testing::StartsWith("\177ELF"));
  }
}

}  // namespace
}  // namespace respool::stream
