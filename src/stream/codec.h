#pragma once

#include <cstdint>
#include <span>

// A lossless code for 16-bit floats, in chunks that a block of a GPU decodes alone.
//
// A value's symbol is its bits 7 to 14, which are a bfloat16's exponent. A chunk has
// - a header: the width of a code in bits, and then the symbols of the codes from 1 on;
// - the other eight bits of each value;
// - each value's code, from the lowest bits of a byte up;
// - the symbols of the values whose code is 0, in order, and padding to a multiple of 16 bytes.
// With a width of 0 every code is 0, which takes 0.2% more than the values.
namespace respool::stream {

inline constexpr int64_t kChunkValues = 1 << 14;
inline constexpr int64_t kChunkBytes = 2 * kChunkValues;
inline constexpr int64_t kChunkHeader = 64;
inline constexpr int64_t kLargestChunk = kChunkHeader + kChunkBytes;

// Returns the bytes that it has written, which are at most `kLargestChunk`.
int64_t encode_chunk(std::span<const uint16_t, kChunkValues> values, char* to);

// False if the bytes are no chunk.
bool decode_chunk(std::span<const char> chunk, std::span<uint16_t, kChunkValues> values);

}  // namespace respool::stream
