#include <gmock/gmock.h>

#include "core/support/tapes.h"

namespace respool::testing {
namespace {

using enum Opcode;
using Method = Reduction::Method;
using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

constexpr Device::Kind kCuda = Device::Kind::Cuda;

TEST(Rows, ANormJoinsTheResidualBeforeItAndTheModulationAfterIt) {
  TapeMaker maker(kCuda);
  const View sum = maker.binary(Add, maker.input({2, 5, 64}), maker.input({2, 5, 64}));
  maker.output(maker.binary(Mul, maker.normalize(sum, cuda_layer_norm_order(64)), maker.input({2, 1, 64})));
  const std::vector<Step> steps = checked(maker);
  ASSERT_EQ(steps.size(), 1);
  EXPECT_THAT(steps[0].kernel->sizes, ElementsAre(2, 5));
  EXPECT_THAT(steps[0].kernel->locals, ::testing::Contains(sum.buffer));
}

TEST(Rows, AValueThatIsNeededLaterIsNotLocal) {
  TapeMaker maker(kCuda);
  const View sum = maker.binary(Add, maker.input({5, 64}), maker.input({5, 64}));
  maker.output(maker.binary(Add, maker.opaque(maker.normalize(sum, cuda_layer_norm_order(64))), sum));
  const std::vector<Step> steps = checked(maker);
  ASSERT_EQ(steps.size(), 3);
  EXPECT_THAT(steps[0].kernel->writes(), ::testing::Contains(sum.buffer));
  EXPECT_THAT(steps[0].kernel->locals, ::testing::Not(::testing::Contains(sum.buffer)));
}

TEST(Rows, ANormJoinsARotationOfEachHead) {
  for (const int64_t row : {16, 48}) {
    TapeMaker maker(kCuda);
    const View normed = maker.normalize(maker.input({240 / row, row}), cuda_layer_norm_order(row));
    const View x = transposed(reshaped(normed, {5, 3, 16}), 0, 1);
    const View turned = maker.concatenate({maker.negate(sliced(x, 2, 8, 16)), sliced(x, 2, 0, 8)}, 2);
    maker.output(maker.binary(Add, x, maker.binary(Mul, turned, maker.input({5, 16}))));
    EXPECT_EQ(checked(maker).size(), 1) << row;
  }
}

TEST(Rows, ANormIsNotCutAlongAConcatenation) {
  TapeMaker maker(kCuda);
  const View whole = maker.concatenate({maker.input({3, 64}), maker.input({5, 64})}, 0);
  maker.output(maker.negate(maker.normalize(whole, cuda_layer_norm_order(64))));
  EXPECT_EQ(checked(maker).size(), 2);
}

TEST(Rows, AReaderOfOtherRowsStaysApart) {
  TapeMaker maker(kCuda);
  const View normed = maker.normalize(maker.input({8, 8}), cuda_layer_norm_order(8));
  maker.output(normed);
  maker.output(maker.negate(maker.binary(Add, normed, transposed(normed, 0, 1))));
  EXPECT_GE(checked(maker).size(), 2);
}

TEST(Rows, ARowTooLongForSharedMemoryIsReducedApart) {
  TapeMaker maker(kCuda);
  const int64_t row = kLongestSharedRow + 8;
  maker.output(maker.negate(maker.normalize(maker.input({2, row}), on(kAda, cuda_group_norm_order(row)))));
  EXPECT_EQ(count_kernels(checked(maker)), 2);
}

TEST(Rows, AClusterTakesALongRowThatIsAlignedAndFits) {
  const auto launches = [](int64_t row) {
    TapeMaker maker(kCuda);
    maker.output(maker.negate(maker.normalize(maker.input({2, row}), on(kHopper, cuda_group_norm_order(row)))));
    return count_kernels(checked(maker));
  };
  EXPECT_EQ(launches(kLongestSharedRow + 8), 1);
  EXPECT_EQ(launches(kLongestSharedRow + 9), 2);
  EXPECT_EQ(launches(1 << 18), 2);
}

TEST(Rows, ALongRowIsNotReducedThroughATransposition) {
  TapeMaker maker(kCuda);
  const View dense = maker.negate(transposed(maker.input({2, 4096, 4}), 1, 2));
  maker.output(maker.negate(maker.normalize(reshaped(dense, {2, 16384}), cuda_group_norm_order(16384))));
  for (const Step& step : checked(maker)) {
    if (!step.kernel || step.kernel->stages.empty()) continue;
    EXPECT_THAT(step.kernel->reads(), ElementsAre(dense.buffer));
    return;
  }
  FAIL() << "no kernel reduces";
}

TEST(Rows, ALoneNormIsLeftToAten) {
  TapeMaker maker(kCuda);
  maker.output(maker.normalize(maker.input({5, 64}), cuda_layer_norm_order(64)));
  EXPECT_EQ(count_kernels(checked(maker)), 0);
}

TEST(Rows, TheOrderOfASumDependsOnItsShape) {
  EXPECT_THAT(*cuda_sum_order(32760, 1536, 4), FieldsAre(Method::Sum, 1536, 32, 1, 4, 4, _));
  EXPECT_THAT(*cuda_sum_order(32760, 8192, 2), FieldsAre(Method::Sum, 8192, 32, 16, 8, 8, _));
  EXPECT_THAT(*cuda_sum_order(1, 2048, 4), FieldsAre(Method::Sum, 2048, 512, 1, 4, 4, _));
  EXPECT_THAT(*cuda_sum_order(5, 2048, 4), FieldsAre(Method::Sum, 2048, 128, 1, 4, 4, _));
  EXPECT_THAT(*cuda_sum_order(100, 127, 4), FieldsAre(Method::Sum, 127, 32, 1, 1, 4, _));
  EXPECT_FALSE(cuda_sum_order(100, 129, 4));
  EXPECT_FALSE(cuda_sum_order(1, 1 << 17, 4));
}

}  // namespace
}  // namespace respool::testing
