#include "base/block_heap.h"

#include <gmock/gmock.h>

#include <map>
#include <optional>
#include <random>
#include <stdexcept>

namespace respool {
namespace {

constexpr size_t kMebibyte = 1 << 20;

// Addresses with no memory behind them. Chunks touch, so a gap that ran over from one into the next would show.
class BlockHeapTest : public testing::Test {
 protected:
  std::shared_ptr<char> new_chunk(size_t bytes) {
    if (is_full) throw std::runtime_error("out of memory");
    char* start = reinterpret_cast<char*>(std::exchange(end, end + bytes));
    chunks[start] = bytes;
    return {start, [this](char* freed) { chunks.erase(freed); }};
  }

  bool is_full = false;
  uintptr_t end = uintptr_t{1} << 32;
  std::map<char*, size_t> chunks;
  std::optional<BlockHeap> heap{[this](size_t bytes) { return new_chunk(bytes); }};
};

TEST_F(BlockHeapTest, FreedNeighboursJoin) {
  std::vector<std::shared_ptr<char>> quarters(4);
  for (std::shared_ptr<char>& block : quarters) block = heap->allocate(5 * kMebibyte);
  char* first = quarters[0].get();
  for (const int index : {0, 2, 3, 1}) quarters[index].reset();
  EXPECT_EQ(heap->allocate(20 * kMebibyte).get(), first);
  EXPECT_EQ(chunks.size(), 1U);
}

TEST_F(BlockHeapTest, TakesTheSmallestGapThatFits) {
  std::shared_ptr<char> large = heap->allocate(64 * kMebibyte);
  char* smaller = heap->allocate(32 * kMebibyte).get();
  large.reset();
  EXPECT_EQ(heap->allocate(30 * kMebibyte).get(), smaller);
}

TEST_F(BlockHeapTest, ASmallBlockSplitsNoLargeGap) {
  char* large = heap->allocate(64 * kMebibyte).get();
  const std::shared_ptr<char> small = heap->allocate(8);
  EXPECT_EQ(heap->allocate(64 * kMebibyte).get(), large);
}

TEST_F(BlockHeapTest, ABlockThatOutlivesTheHeapKeepsOnlyItsChunk) {
  std::shared_ptr<char> kept = heap->allocate(8);
  heap->allocate(64 * kMebibyte);
  EXPECT_EQ(chunks.size(), 2U);
  heap.reset();
  EXPECT_THAT(chunks, testing::ElementsAre(testing::Key(kept.get())));
  kept.reset();
  EXPECT_TRUE(chunks.empty());
}

TEST_F(BlockHeapTest, GoesOnAfterMemoryHasRunOut) {
  is_full = true;
  EXPECT_THROW(heap->allocate(8), std::runtime_error);
  is_full = false;
  EXPECT_NE(heap->allocate(8), nullptr);
}

TEST_F(BlockHeapTest, LiveBlocksAreAlignedApartAndInsideOneChunk) {
  std::mt19937 random(0);
  std::map<char*, std::pair<size_t, std::shared_ptr<char>>> live;
  for (int round = 0; round < 5000; ++round) {
    if (live.size() > random() % 64) live.erase(std::next(live.begin(), static_cast<int>(random() % live.size())));
    const size_t bytes = 1 + random() % (size_t{1} << random() % 27);
    const std::shared_ptr<char> block = heap->allocate(bytes);
    const auto [placed, is_new] = live.try_emplace(block.get(), bytes, block);
    ASSERT_TRUE(is_new);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block.get()) % BlockHeap::kAlignment, 0U);
    const auto [chunk, size] = *std::prev(chunks.upper_bound(block.get()));
    ASSERT_TRUE(block.get() + bytes <= chunk + size);
    ASSERT_TRUE(placed == live.begin() || std::prev(placed)->first + std::prev(placed)->second.first <= block.get());
    ASSERT_TRUE(std::next(placed) == live.end() || block.get() + bytes <= std::next(placed)->first);
  }
  EXPECT_LT(chunks.size(), 64U);
}

}  // namespace
}  // namespace respool
