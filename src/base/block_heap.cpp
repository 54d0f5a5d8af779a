#include "base/block_heap.h"

#include <algorithm>
#include <map>

#include "base/forks.h"

namespace respool {
namespace {

// The sizes of torch's own allocator, so that a budget's margins hold for both.
constexpr size_t kLargestSmallBlock = 1 << 20;
constexpr size_t kSmallChunk = 2 << 20;
constexpr size_t kSharedChunk = 20 << 20;

size_t next_multiple(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

size_t chunk_bytes_for(size_t block) {
  if (block <= kLargestSmallBlock) return kSmallChunk;
  return block < kSharedChunk / 2 ? kSharedChunk : next_multiple(block, kSmallChunk);
}

ForkSafeMutex gaps_mutex;

}  // namespace

class BlockHeap::Chunk {
 public:
  Chunk(std::shared_ptr<char> memory, size_t bytes) : gaps{{memory.get(), bytes}}, memory_(std::move(memory)) {}

  void add_gap(char* start, size_t bytes) {
    const std::lock_guard lock(gaps_mutex);
    if (const auto next = gaps.extract(start + bytes)) bytes += next.mapped();
    const auto gap = gaps.emplace(start, bytes).first;
    if (gap == gaps.begin()) return;
    if (auto& [earlier, its_bytes] = *std::prev(gap); earlier + its_bytes == start) {
      its_bytes += bytes;
      gaps.erase(gap);
    }
  }

  std::map<char*, size_t> gaps;  // no two touch

 private:
  std::shared_ptr<char> memory_;
};

std::shared_ptr<char> BlockHeap::cut_best_fit(const Chunks& chunks, size_t bytes) {
  std::unique_lock lock(gaps_mutex);
  std::shared_ptr<Chunk> best;
  char* start = nullptr;
  size_t room = 0;
  for (const std::shared_ptr<Chunk>& chunk : chunks) {
    for (const auto& [address, size] : chunk->gaps) {
      if (size >= bytes && (!best || size < room)) std::tie(best, start, room) = std::tie(chunk, address, size);
    }
  }
  if (!best) return nullptr;
  best->gaps.erase(start);
  if (room > bytes) best->gaps.emplace(start + bytes, room - bytes);
  lock.unlock();
  return {start, [best, bytes](char* freed) { best->add_gap(freed, bytes); }};
}

std::shared_ptr<char> BlockHeap::allocate(size_t bytes) {
  bytes = next_multiple(std::max<size_t>(bytes, 1), kAlignment);
  Chunks& chunks = bytes <= kLargestSmallBlock ? of_small_blocks_ : of_large_blocks_;
  if (std::shared_ptr<char> block = cut_best_fit(chunks, bytes)) return block;
  const size_t size = chunk_bytes_for(bytes);
  chunks.push_back(std::make_shared<Chunk>(new_chunk_(size), size));
  return cut_best_fit(chunks, bytes);
}

}  // namespace respool
