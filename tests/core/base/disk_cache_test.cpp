#include "base/disk_cache.h"

#include <gtest/gtest.h>

#include <atomic>
#include <fstream>
#include <thread>
#include <vector>

#include "core/support/scratch_folder.h"

namespace respool::testing {
namespace {

std::filesystem::path only_file(const std::filesystem::path& folder) {
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 1);
  return std::filesystem::directory_iterator(folder)->path();
}

TEST(DiskCache, ReturnsWhatAnotherInstanceWroteUnderTheSameKeyOnly) {
  const ScratchFolder folder;
  const std::string value("a\0b", 3);
  DiskCache(folder.path / "new").write("key", value);
  EXPECT_EQ(DiskCache(folder.path / "new").read("key"), value);
  EXPECT_EQ(DiskCache(folder.path / "new").read("key2"), std::nullopt);
}

TEST(DiskCache, StaysWithinItsLimitAndKeepsWhatIsUsedAndWhatIsNotItsOwn) {
  constexpr uintmax_t kLimit = 256 << 10;
  const ScratchFolder folder;
  std::ofstream(folder.path / "notes.bin") << "mine";
  const DiskCache cache(folder.path, kLimit);
  const std::string value(4000, 'x');
  cache.write("used", value);
  for (int i = 0; i < 300; ++i) {
    cache.write(std::to_string(i), value);
    ASSERT_EQ(cache.read("used"), value);
  }
  uintmax_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder.path)) bytes += entry.file_size();
  EXPECT_LE(bytes, kLimit);
  EXPECT_GT(bytes, kLimit / 2);
  EXPECT_EQ(cache.read("0"), std::nullopt);
  EXPECT_TRUE(std::filesystem::exists(folder.path / "notes.bin"));
}

TEST(DiskCache, TakesADamagedEntryForAMissAndReplacesIt) {
  const ScratchFolder folder;
  const DiskCache cache(folder.path);
  for (const int kept : {0, 4, 25}) {
    cache.write("key", "a value of some length");
    std::filesystem::resize_file(only_file(folder.path), kept);
    EXPECT_EQ(cache.read("key"), std::nullopt);
  }
  cache.write("key", "value");
  std::ofstream(only_file(folder.path), std::ios::app) << "x";
  EXPECT_EQ(cache.read("key"), std::nullopt);
  cache.write("key", "value");
  EXPECT_EQ(cache.read("key"), "value");
}

TEST(DiskCache, WorksWithoutAFolderThatItCanWrite) {
  const ScratchFolder folder;
  std::ofstream(folder.path / "file") << "in the way";
  const DiskCache cache(folder.path / "file" / "kernels");
  cache.write("key", "value");
  EXPECT_EQ(cache.read("key"), std::nullopt);
}

TEST(DiskCache, NeverShowsAHalfWrittenEntry) {
  const ScratchFolder folder;
  const std::string value(1 << 16, 'v');
  std::atomic<int> hits = 0;
  std::vector<std::thread> writers(4);
  for (std::thread& writer : writers) {
    writer = std::thread([&] {
      for (int i = 0; i < 50; ++i) {
        DiskCache(folder.path).write("key", value);
        hits += DiskCache(folder.path).read("key") == value;
      }
    });
  }
  for (std::thread& writer : writers) writer.join();
  EXPECT_EQ(hits, 200);
  only_file(folder.path);
}

}  // namespace
}  // namespace respool::testing
