#include "core/support/matmuls.h"

#include <gmock/gmock.h>

#include <random>

namespace respool::testing {
namespace {

using ::testing::ElementsAre;

struct Matmuls : ::testing::Test {
  TapeMaker maker{Device::Kind::Cuda};
  View x = maker.input({6, 16});

  View project(int64_t columns) { return linear(maker, x, maker.input({columns, 16}), maker.input({columns})); }
};

TEST_F(Matmuls, SiblingsWithTheirOwnEpiloguesAreOneLaunchUnlessMemoryIsShort) {
  maker.output(maker.negate(project(24)));
  maker.output(project(8));
  maker.output(maker.binary(Opcode::Mul, reshaped(project(8), {2, 3, 8}), maker.input({2, 1, 8})));
  const std::vector<Step> steps = checked_matmuls(maker);
  ASSERT_EQ(steps.size(), 1);
  EXPECT_EQ(steps[0].kernel->stages.size(), 3);
  EXPECT_TRUE(steps[0].kernel->matmul.reads_early);
  EXPECT_EQ(checked_matmuls(maker, {}, true).size(), 3);
}

TEST_F(Matmuls, AGateMeetsItsValueInOneEpilogue) {
  const View gate = maker.negate(project(24));
  maker.output(maker.binary(Opcode::Mul, gate, project(24)));
  const View both = linear(maker, maker.input({6, 16}), maker.input({48, 16}), maker.input({48}));
  maker.output(maker.binary(Opcode::Mul, maker.negate(sliced(both, 1, 24, 48)), sliced(both, 1, 0, 24)));
  const std::vector<Step> steps = checked_matmuls(maker);
  ASSERT_EQ(steps.size(), 2);
  for (const Step& step : steps) {
    EXPECT_EQ(step.kernel->weights.size(), 2);
    EXPECT_EQ(step.kernel->writes().size(), 1);
  }
}

TEST_F(Matmuls, AResultThatOthersNeedIsStoredToo) {
  const View y = project(8);
  maker.output(maker.negate(y));
  maker.output(maker.opaque(y));
  const std::vector<Step> steps = checked_matmuls(maker);
  ASSERT_EQ(steps.size(), 2);
  EXPECT_EQ(steps[0].kernel->writes().size(), 2);
}

TEST_F(Matmuls, AnEpilogueDoesNotWriteWhatOtherBlocksStillRead) {
  maker.update(Opcode::Add, x, maker.negate(project(16)));
  EXPECT_EQ(checked_matmuls(maker).size(), 2);
}

TEST_F(Matmuls, AWeightIsUnpackedInTheLaunch) {
  for (int i = 0; i < 2; ++i) {
    const View weight = maker.binary(Opcode::Mul, maker.negate(maker.input({48, 8})), maker.input({48, 1}));
    maker.output(linear(maker, x, reshaped(weight, {24, 16})));
  }
  const std::vector<Step> steps = checked_matmuls(maker);
  ASSERT_EQ(steps.size(), 1);
  EXPECT_TRUE(steps[0].kernel->matmul.unpacks);
}

TEST_F(Matmuls, AWeightThatThePlanWritesIsNotReadEarly) {
  const View weight = maker.input({8, 16});
  maker.output(linear(maker, x, weight));
  maker.update(Opcode::Add, weight, maker.input({8, 16}));
  EXPECT_FALSE(checked_matmuls(maker)[0].kernel->matmul.reads_early);
}

TEST_F(Matmuls, OnlyAKernelThatIsFollowedByKernelsLeads) {
  const View y = linear(maker, project(16), maker.input({16, 16}));
  maker.output(linear(maker, maker.opaque(y), maker.input({8, 16})));
  Plan plan{maker.tape, {}, checked_matmuls(maker)};
  reschedule(plan, 1);
  EXPECT_THAT(find_leading_steps(plan, plan.serial), ElementsAre(true, false, false, false));
  plan.serial[2] = {1, {0}};
  EXPECT_THAT(find_leading_steps(plan, plan.serial), ElementsAre(false, true, false, false));
}

// All values are 8 x 8, so any can be an input, a weight or an epilogue's operand.
TEST(RandomMatmuls, KeepTheirResultsWhateverTheTunerTakes) {
  size_t joined = 0;
  for (unsigned seed = 0; seed < 1500; ++seed) {
    SCOPED_TRACE(seed);
    std::minstd_rand random(seed + 1);
    TapeMaker maker(Device::Kind::Cuda);
    std::vector<View> values{maker.input({8, 8}), maker.input({8, 8})};
    const auto recent = [&] { return values[values.size() - 1 - random() % std::min<size_t>(4, values.size())]; };
    const auto operand = [&] {
      const View view = recent();
      return std::array{
          view, view, view, transposed(view, 0, 1), sliced(view, 0, 2, 3), maker.input({8, 8})}[random() % 6];
    };
    for (int op = 0; op < 12; ++op) {
      const View a = recent();
      const unsigned choice = random() % 9;
      if (choice < 3) values.push_back(linear(maker, a, random() % 3 ? maker.input({8, 8}) : recent()));
      if (choice == 3) values.push_back(maker.negate(a));
      if (choice == 4 || choice == 5) values.push_back(maker.binary(Opcode::Sub, a, operand()));
      if (choice == 6) values.push_back(maker.opaque(a));
      if (choice == 7) maker.update(Opcode::Sub, a, maker.negate(operand()));
      if (choice == 8) maker.output(maker.binary(Opcode::Sub, maker.negate(sliced(a, 1, 0, 4)), sliced(a, 1, 4, 8)));
    }
    maker.output(values.back());
    maker.output(recent());
    TestTuner tuner;
    tuner.accepts = [&](const MatmulOffer& offer) { return joined += offer.replaced.size() - 1, random() % 4 > 0; };
    checked_matmuls(maker, tuner);
  }
  EXPECT_GT(joined, 1000);
}

}  // namespace
}  // namespace respool::testing
