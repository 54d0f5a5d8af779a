#include "cuda/nvrtc.h"

#include <gmock/gmock.h>

#include <array>

namespace respool::cuda {
namespace {

constexpr std::array kKnownTo126{50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90};
constexpr std::array kKnownTo128{70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120};
constexpr std::array kKnownTo130{75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};

TEST(NvrtcTarget, IsTheGpusOwnIfTheCompilerKnowsIt) {
  EXPECT_EQ(target_for(87, kKnownTo130), "sm_87");
  EXPECT_EQ(target_for(90, kKnownTo130), "sm_90a");
  EXPECT_EQ(target_for(121, kKnownTo130), "sm_121");
}

TEST(NvrtcTarget, IsAnEarlierCubinOfTheSameMajorVersion) {
  EXPECT_EQ(target_for(121, kKnownTo128), "sm_120");
  EXPECT_EQ(target_for(103, kKnownTo128), "sm_100");
  EXPECT_EQ(target_for(88, kKnownTo128), "sm_86");
  EXPECT_EQ(target_for(91, kKnownTo126), "sm_90");
}

TEST(NvrtcTarget, IsPtxForANewMajorVersion) {
  EXPECT_EQ(target_for(120, kKnownTo126), "compute_90");
  EXPECT_EQ(target_for(110, kKnownTo128), "compute_100");
  EXPECT_EQ(target_for(130, kKnownTo130), "compute_121");
}

TEST(NvrtcTarget, AGpuThatIsTooOldGetsAdvice) {
  EXPECT_THAT([] { target_for(61, kKnownTo130); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("compute capability 6.1: install")));
}

}  // namespace
}  // namespace respool::cuda
