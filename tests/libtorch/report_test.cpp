#include <respool/report.h>

#include <fstream>

#include "support.h"

namespace respool::testing {
namespace {

std::filesystem::path written(const std::string& name, const std::string& text) {
  const char* folder = std::getenv("RESPOOL_CASES");
  std::filesystem::path path = std::filesystem::path(folder ? folder : ::testing::TempDir()) / name;
  std::ofstream(path) << text;
  return path;
}

TEST(Reports, AreReadSummedAndWrittenAgain) {
  const Report first(
      {written("first.json", R"({"format_version": 1, "scopes": [{"path": ""}, {"path": "a", "parent": 0}],
      "sections": {"eager": {"events": [{"name": "mm", "scope": 1, "duration_us": 3}, {"duration_us": 2}]}}})")});
  const std::vector<Report::Section> sections =
      Report({written("again.json", first.render(Report::Format::Json))}).sections();
  ASSERT_EQ(sections.size(), 1);
  EXPECT_EQ(sections[0].device_us, 5);
  EXPECT_EQ(sections[0].unattributed_us, 2);
  EXPECT_EQ(sections[0].modules.back().path, "a");
  EXPECT_EQ(sections[0].modules.back().self_us, 3);
  EXPECT_THAT(first.render(Report::Format::Text), ::testing::HasSubstr("Ops in eager"));
  EXPECT_THAT([] { Report({written("cut.json", "{\"sections\":")}); }, fails_with<std::runtime_error>("cut.json:1"));
}

}  // namespace
}  // namespace respool::testing
