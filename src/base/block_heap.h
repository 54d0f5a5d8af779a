#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

namespace respool {

// Cuts blocks from chunks of memory that it never reads, such as a GPU's. A freed block stays in its chunk, and a
// chunk is freed once the heap and all of its blocks are gone. Any thread may free a block.
class BlockHeap {
 public:
  static constexpr size_t kAlignment = 512;  // of a block, from the start of its chunk

  using NewChunk = std::function<std::shared_ptr<char>(size_t bytes)>;
  explicit BlockHeap(NewChunk new_chunk) : new_chunk_(std::move(new_chunk)) {}

  // Takes the smallest gap that is large enough, or a new chunk. One thread at a time may call this.
  std::shared_ptr<char> allocate(size_t bytes);

 private:
  class Chunk;
  using Chunks = std::vector<std::shared_ptr<Chunk>>;

  static std::shared_ptr<char> cut_best_fit(const Chunks& chunks, size_t bytes);

  NewChunk new_chunk_;
  Chunks of_small_blocks_;  // apart, since a small block that lives long would split a large gap
  Chunks of_large_blocks_;
};

}  // namespace respool
