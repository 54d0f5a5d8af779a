#include "weights/blocks.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace respool::weights {
namespace {

using Block = const uint8_t*;

template <typename Number>
Number number_at(Block at) {
  Number number;
  std::memcpy(&number, at, sizeof(number));
  return number;
}

float half_at(Block at) {
  const uint32_t bits = number_at<uint16_t>(at);
  const uint32_t exponent = bits >> 10 & 31;
  const uint32_t fraction = bits & 1023;
  const float size = exponent == 0
                         ? static_cast<float>(fraction) * 0x1p-24F
                         : std::bit_cast<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
  return bits >> 15 ? -size : size;
}

// Field `i` of those of kBits bits at `at`. A group of kLanes bytes holds kLanes fields in its lowest bits, the next
// kLanes in the bits above those, and so on.
template <int kBits, int kLanes>
int field(Block at, int i) {
  constexpr int kInGroup = kLanes * 8 / kBits;
  return at[i / kInGroup * kLanes + i % kLanes] >> (i % kInGroup / kLanes * kBits) & ((1 << kBits) - 1);
}

float times(float scale, int level) { return scale * static_cast<float>(level); }

// Q4_0 to Q5_1: a scale, perhaps a minimum, perhaps 32 fifth bits, and 32 nibbles.
template <int kBits, bool kHasMinimum>
void unpack_small(Block block, float* to) {
  const float scale = half_at(block);
  const float minimum = kHasMinimum ? half_at(block + 2) : 0;
  const Block fifths = block + (kHasMinimum ? 4 : 2);
  const Block nibbles = fifths + (kBits == 5 ? 4 : 0);
  for (int i = 0; i < 32; ++i) {
    const int level = field<4, 16>(nibbles, i) | (kBits == 5 ? field<1, 1>(fifths, i) << 4 : 0);
    to[i] = kHasMinimum ? times(scale, level) + minimum : times(scale, level - (1 << (kBits - 1)));
  }
}

void unpack_q8_0(Block block, float* to) {
  const float scale = half_at(block);
  for (int i = 0; i < 32; ++i) to[i] = times(scale, number_at<int8_t>(block + 2 + i));
}

// The K types have 256 values in groups of 16 or 32. A group's own scale is a small multiple of the block's.
void unpack_q2_k(Block block, float* to) {
  for (int group = 0; group < 16; ++group) {
    const float scale = times(half_at(block + 80), block[group] & 15);
    const float shift = times(half_at(block + 82), block[group] >> 4);
    for (int i = 16 * group; i < 16 * (group + 1); ++i) to[i] = times(scale, field<2, 32>(block + 16, i)) - shift;
  }
}

void unpack_q3_k(Block block, float* to) {
  for (int group = 0; group < 16; ++group) {
    const int multiple = field<4, 8>(block + 96, group) | field<2, 4>(block + 104, group) << 4;
    const float scale = times(half_at(block + 108), multiple - 32);
    for (int i = 16 * group; i < 16 * (group + 1); ++i) {
      to[i] = times(scale, (field<2, 32>(block + 32, i) | field<1, 32>(block, i) << 2) - 4);
    }
  }
}

// Q4_K and Q5_K. The multiples have six bits: those of the last four groups are a nibble, and the two bits that the
// first four leave free.
template <int kBits>
void unpack_k_with_shifts(Block block, float* to) {
  const Block nibbles = block + (kBits == 5 ? 48 : 16);
  for (int group = 0; group < 8; ++group) {
    const auto multiple = [&](int row) {
      const int byte = block[4 + 4 * row + group % 4];
      return group < 4 ? byte & 63 : field<4, 4>(block + 12, 4 * row + group % 4) | byte >> 6 << 4;
    };
    const float scale = times(half_at(block), multiple(0));
    const float shift = times(half_at(block + 2), multiple(1));
    for (int i = 32 * group; i < 32 * (group + 1); ++i) {
      to[i] = times(scale, field<4, 32>(nibbles, i) | (kBits == 5 ? field<1, 32>(block + 16, i) << 4 : 0)) - shift;
    }
  }
}

void unpack_q6_k(Block block, float* to) {
  for (int group = 0; group < 16; ++group) {
    const float scale = times(half_at(block + 208), number_at<int8_t>(block + 192 + group));
    for (int i = 16 * group; i < 16 * (group + 1); ++i) {
      to[i] = times(scale, (field<4, 64>(block, i) | field<2, 32>(block + 128, i) << 4) - 32);
    }
  }
}

constexpr int kUnevenLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr int kDoubledE2M1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

void look_up_32(const int (&levels)[16], float scale, Block nibbles, float* to) {
  for (int i = 0; i < 32; ++i) to[i] = times(scale, levels[field<4, 16>(nibbles, i)]);
}

void unpack_iq4_nl(Block block, float* to) { look_up_32(kUnevenLevels, half_at(block), block + 2, to); }

void unpack_iq4_xs(Block block, float* to) {
  Block nibbles = block + 8;
  for (int group = 0; group < 8; ++group, nibbles += 16, to += 32) {
    const int multiple = field<4, 1>(block + 4, group) | field<2, 1>(block + 2, group) << 4;
    look_up_32(kUnevenLevels, times(half_at(block), multiple - 32), nibbles, to);
  }
}

void unpack_mxfp4(Block block, float* to) { look_up_32(kDoubledE2M1, std::ldexp(1.0F, block[0] - 128), block + 1, to); }

// A byte is a fraction of 256, whose digits in base 3 are the levels.
void unpack_tq1_0(Block block, float* to) {
  const float scale = half_at(block + 52);
  for (const auto& [lanes, digits] : {std::pair(32, 5), std::pair(16, 5), std::pair(4, 4)}) {
    for (int digit = 0, power = 1; digit < digits; ++digit, power *= 3) {
      for (int lane = 0; lane < lanes; ++lane) *to++ = times(scale, block[lane] * power % 256 * 3 / 256 - 1);
    }
    block += lanes;
  }
}

void unpack_tq2_0(Block block, float* to) {
  const float scale = half_at(block + 64);
  for (int i = 0; i < 256; ++i) to[i] = times(scale, field<2, 32>(block, i) - 1);
}

struct BlockFormat {
  int number;
  ElementType type;
  void (*unpack)(Block, float*) = nullptr;
};

constexpr ElementType blocks_of(std::string_view name, int values, int bytes) {
  return {name, 8 * bytes, Kind::Blocks, values};
}

constexpr BlockFormat kBlockFormats[] = {
    {2, blocks_of("Q4_0", 32, 18), unpack_small<4, false>},
    {3, blocks_of("Q4_1", 32, 20), unpack_small<4, true>},
    {6, blocks_of("Q5_0", 32, 22), unpack_small<5, false>},
    {7, blocks_of("Q5_1", 32, 24), unpack_small<5, true>},
    {8, blocks_of("Q8_0", 32, 34), unpack_q8_0},
    {9, blocks_of("Q8_1", 32, 40)},
    {10, blocks_of("Q2_K", 256, 84), unpack_q2_k},
    {11, blocks_of("Q3_K", 256, 110), unpack_q3_k},
    {12, blocks_of("Q4_K", 256, 144), unpack_k_with_shifts<4>},
    {13, blocks_of("Q5_K", 256, 176), unpack_k_with_shifts<5>},
    {14, blocks_of("Q6_K", 256, 210), unpack_q6_k},
    {15, blocks_of("Q8_K", 256, 292)},
    {16, blocks_of("IQ2_XXS", 256, 66)},
    {17, blocks_of("IQ2_XS", 256, 74)},
    {18, blocks_of("IQ3_XXS", 256, 98)},
    {19, blocks_of("IQ1_S", 256, 50)},
    {20, blocks_of("IQ4_NL", 32, 18), unpack_iq4_nl},
    {21, blocks_of("IQ3_S", 256, 110)},
    {22, blocks_of("IQ2_S", 256, 82)},
    {23, blocks_of("IQ4_XS", 256, 136), unpack_iq4_xs},
    {29, blocks_of("IQ1_M", 256, 56)},
    {34, blocks_of("TQ1_0", 256, 54), unpack_tq1_0},
    {35, blocks_of("TQ2_0", 256, 66), unpack_tq2_0},
    {39, blocks_of("MXFP4", 32, 17), unpack_mxfp4},
    {40, blocks_of("NVFP4", 64, 36)},
    {41, blocks_of("Q1_0", 128, 18)},
};

constexpr std::pair<int, std::string_view> kPlainNumbers[] = {{0, "F32"},  {1, "F16"},  {24, "I8"},  {25, "I16"},
                                                              {26, "I32"}, {27, "I64"}, {28, "F64"}, {30, "BF16"}};

auto unpacker_of(const ElementType& type) -> decltype(BlockFormat::unpack) {
  for (const BlockFormat& format : kBlockFormats) {
    if (format.type.name == type.name) return format.unpack;
  }
  return nullptr;
}

}  // namespace

const ElementType* gguf_type(int64_t number) {
  for (const auto& [known, name] : kPlainNumbers) {
    if (known == number) return element_type(name);
  }
  for (const BlockFormat& format : kBlockFormats) {
    if (format.number == number) return &format.type;
  }
  return nullptr;
}

bool can_unpack(const ElementType& type) { return unpacker_of(type) != nullptr; }

void unpack(const ElementType& type, std::span<const char> blocks, float* to) {
  const auto unpack_block = unpacker_of(type);
  const size_t step = type.bits / 8;
  if (!unpack_block || blocks.size() % step != 0) throw std::invalid_argument("these are no blocks to unpack");
  for (size_t at = 0; at < blocks.size(); at += step, to += type.block) {
    unpack_block(reinterpret_cast<Block>(&blocks[at]), to);
  }
}

}  // namespace respool::weights
