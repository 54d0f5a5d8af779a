// Any bytes are refused or decoded within their bounds, and any values come back as they were.

#include <cstdlib>
#include <cstring>
#include <vector>

#include "stream/codec.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace respool::stream;
  if (size == 0) return 0;
  // Few inputs are as long as a chunk, so each is repeated. Its last byte says how much is cut off.
  std::vector<char> repeated(kLargestChunk);
  for (size_t i = 0; i < repeated.size(); ++i) repeated[i] = static_cast<char>(data[i % size]);
  std::vector<uint16_t> values(kChunkValues);
  std::vector<uint16_t> decoded(kChunkValues);
  decode_chunk(std::vector(repeated.begin(), repeated.end() - 128L * data[size - 1]),
               std::span(decoded).first<kChunkValues>());

  std::memcpy(values.data(), repeated.data(), kChunkBytes);
  std::vector<char> chunk(kLargestChunk);
  chunk.resize(encode_chunk(std::span(values).first<kChunkValues>(), chunk.data()));
  if (!decode_chunk(std::vector(chunk), std::span(decoded).first<kChunkValues>()) || decoded != values) std::abort();
  return 0;
}
