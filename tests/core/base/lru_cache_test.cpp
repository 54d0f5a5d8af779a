#include "base/lru_cache.h"

#include <gtest/gtest.h>

#include <string>

namespace respool {
namespace {

TEST(LruCache, EvictsOnlyTheLeastRecentlyUsedEntry) {
  LruCache<std::string, int> cache(2);
  cache.put("a", 1);
  cache.put("b", 2);
  EXPECT_EQ(*cache.find("a"), 1);
  cache.put("c", 3);
  EXPECT_EQ(cache.size(), 2U);
  EXPECT_EQ(*cache.newest(), 3);
  EXPECT_EQ(cache.find("b"), nullptr);
  EXPECT_EQ(*cache.find("a"), 1);
}

TEST(LruCache, ReplacesAValueWithoutEvicting) {
  LruCache<int, int> cache(2);
  cache.put(1, 1);
  cache.put(2, 2);
  cache.put(1, 5);
  EXPECT_EQ(*cache.newest(), 5);
  EXPECT_EQ(*cache.find(2), 2);
  cache.clear();
  EXPECT_EQ(cache.newest(), nullptr);
}

}  // namespace
}  // namespace respool
