#include <gmock/gmock.h>

#include <atomic>
#include <numeric>

#include "core/support/safetensors_files.h"
#include "core/support/scratch_folder.h"
#include "weights/assignment.h"
#include "weights/error.h"
#include "weights/reader.h"

namespace respool::weights {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr std::string_view kHeader = R"({"b": {"dtype": "U8", "shape": [10, 100], "data_offsets": [24, 1024]},
    "__metadata__": {"format": "pt"}, "a": {"dtype": "F32", "shape": [6], "data_offsets": [0, 24]}}  )";

class Weights : public ::testing::Test {
 protected:
  Weights() {
    std::iota(data.begin(), data.end(), 0);
    testing::write_file(path, testing::safetensors(kHeader, data));
  }

  testing::ScratchFolder folder;
  std::filesystem::path path = folder.path / "model.safetensors";
  std::string data = std::string(1024, '\0');
  std::vector<char> ring = std::vector<char>(256);
};

TEST_F(Weights, ReadsDirectlyAndThroughTheRing) {
  const Checkpoint checkpoint(folder.path);
  std::string read(data.size(), '\0');
  const auto deliver = [&](uint64_t first, std::span<char> piece) {
    EXPECT_LE(piece.size(), 64U);
    std::copy(piece.begin(), piece.end(), &read[24 + first]);
  };
  const Transfer transfers[] = {{&checkpoint.tensors()[1], nullptr, deliver}, {&checkpoint.tensors()[0], read.data()}};
  uint64_t last = 0;
  read_tensors(transfers, ring, 3, [&](uint64_t done, uint64_t) { last = done; });
  EXPECT_EQ(read, data);
  EXPECT_EQ(last, data.size());
}

TEST_F(Weights, AFailureInTheMiddleReachesTheCallerAndStopsTheReading) {
  const Checkpoint checkpoint(path);
  std::atomic<int> pieces = 0;
  const Transfer transfer{&checkpoint.tensors()[1], nullptr, [&](uint64_t, std::span<char>) {
                            if (++pieces == 2) throw Error("the device is full");
                          }};
  const auto read = [&] { read_tensors({&transfer, 1}, ring, 1, [](uint64_t, uint64_t) {}); };
  EXPECT_THAT(read, ThrowsMessage<Error>(HasSubstr("the device is full")));
  EXPECT_EQ(pieces, 2);
}

TEST_F(Weights, EveryTruncationIsRefused) {
  for (uintmax_t size = std::filesystem::file_size(path); size-- > 0;) {
    std::filesystem::resize_file(path, size);
    EXPECT_THAT([&] { return Checkpoint(path).path(); }, ThrowsMessage<Error>(HasSubstr("truncated"))) << size;
  }
}

TEST_F(Weights, AViewIsFilledOnlyByViewsWithoutGaps) {
  const Checkpoint checkpoint(path);
  const auto fates = [&](int64_t stride) {
    const Slot slots[] = {{.name = "a", .type = *element_type("F32"), .shape = {6}, .strides = {stride}},
                          {.name = "part", .type = *element_type("F16"), .offset = 8, .shape = {4}, .strides = {1}}};
    const Assignment assignment = assign(slots, checkpoint, {}, false);
    return std::vector{assignment.sources[0].fate, assignment.sources[1].fate};
  };
  EXPECT_THAT(fates(1), ElementsAre(Fate::Read, Fate::Shared));
  EXPECT_THAT(fates(2), ElementsAre(Fate::Read, Fate::Unfilled));
}

TEST_F(Weights, ChunksAreVerbatimOnlyWhereTheirBytesLieTogether) {
  Checkpoint checkpoint(path);
  checkpoint.chunk({{"a", {0, {"a0", "a1"}}}, {"b", {1, {"b0", "b1", "b2"}}}});
  const StoredTensor& half = checkpoint.tensors()[1];
  const StoredTensor& columns = checkpoint.tensors()[4];
  EXPECT_TRUE(half.is_verbatim());
  EXPECT_EQ(half.file->text(half.offset, half.bytes), data.substr(12, 12));
  EXPECT_FALSE(columns.is_verbatim());
  EXPECT_THAT(columns.shape, ElementsAre(10, 32));
  std::string read(4, '\0');
  columns.read(30, 4, read.data());
  EXPECT_EQ(read, data.substr(24 + 98, 2) + data.substr(24 + 168, 2));
}

TEST_F(Weights, APickleIsRefusedWithoutPython) {
  testing::write_file(path, "PK\x03\x04 and so on");
  EXPECT_THAT([&] { return Checkpoint(path).path(); }, ThrowsMessage<Error>(HasSubstr("it is a torch.save file")));
}

TEST_F(Weights, SafetensorsMayBeginAsAPickleDoes) {
  testing::write_file(path, testing::safetensors(std::string(kHeader).append(0x280 - kHeader.size(), ' '), data));
  EXPECT_EQ(Checkpoint(path).tensors().size(), 2U);
}

std::vector<std::string> matched(const std::vector<std::string>& wanted, const std::vector<StoredTensor>& stored,
                                 const Naming& naming = {}) {
  std::vector<std::string> names;
  for (const StoredTensor* tensor : match_names(wanted, stored, naming)) names.push_back(tensor ? tensor->name : "");
  return names;
}

TEST(Names, PrefixesAndOlderSpellings) {
  const Naming bert{.base_model = "bert"};
  EXPECT_THAT(matched({"LayerNorm.weight"}, {{"bert.LayerNorm.gamma"}}, bert), ElementsAre("bert.LayerNorm.gamma"));
  EXPECT_THAT(matched({"bert.w", "head"}, {{"w"}}, bert), ElementsAre("w", ""));
  EXPECT_THAT(matched({"new"}, {{"old"}}, {{{"old", "new"}}}), ElementsAre("old"));
  EXPECT_THAT(matched({"subto_q.weight"}, {{"subquery.weight"}}), ElementsAre(""));
}

TEST(Names, TheExactNameWinsAndAChoiceIsNotGuessed) {
  EXPECT_THAT(matched({"bert.w", "w"}, {{"w"}}, {.base_model = "bert"}), ElementsAre("", "w"));
  EXPECT_THAT(matched({"w"}, {{"module.w"}, {"w"}}), ElementsAre("w"));
  EXPECT_THAT(matched({"w"}, {{"module.w"}, {"_orig_mod.w"}}), ElementsAre(""));
}

}  // namespace
}  // namespace respool::weights
