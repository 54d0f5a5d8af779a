#include <gmock/gmock.h>

#include "core/support/tapes.h"

namespace respool::testing {
namespace {

using enum Opcode;

TEST(Fuse, JoinsAChainThroughViewsAndBroadcasts) {
  TapeMaker maker;
  const View x = maker.input({6, 8});
  const View scale = maker.negate(maker.input({8}));
  const View heads = reshaped(maker.binary(Mul, x, scale), {6, 2, 4});
  maker.output(maker.binary(Add, transposed(heads, 0, 1), maker.input({4})));
  const std::vector<Step> steps = checked(maker);
  ASSERT_EQ(steps.size(), 1);
  EXPECT_THAT(steps[0].kernel->ops, ::testing::ElementsAre(0, 1, 2));
  EXPECT_EQ(steps[0].kernel->stores.size(), 1);
}

TEST(Fuse, StoresAValueThatIsAlsoNeededInMemoryFromTheSameKernel) {
  TapeMaker maker;
  const View sum = maker.binary(Add, maker.input({5, 7}), maker.input({5, 7}));
  maker.output(maker.opaque(maker.binary(Mul, sum, sum)));
  maker.output(sum);
  const std::vector<Step> steps = checked(maker);
  ASSERT_EQ(steps.size(), 2);
  EXPECT_EQ(steps[0].kernel->stores.size(), 2);
}

TEST(Fuse, MakesOneKernelOfAHalfSplitRotation) {
  TapeMaker maker;
  const View x = transposed(maker.input({5, 3, 8}), 0, 1);
  const View turned = maker.concatenate({maker.negate(sliced(x, 2, 4, 8)), sliced(x, 2, 0, 4)}, 2);
  maker.output(
      maker.binary(Add, maker.binary(Mul, x, maker.input({5, 8})), maker.binary(Mul, turned, maker.input({5, 8}))));
  EXPECT_EQ(checked(maker).size(), 1);
}

TEST(Fuse, MakesOneKernelOfInterleavedWrites) {
  TapeMaker maker;
  const View x = maker.input({5, 8});
  const View out = maker.empty({5, 8});
  maker.copy(sliced(out, 1, 0, 8, 2), maker.binary(Sub, sliced(x, 1, 0, 8, 2), sliced(x, 1, 1, 8, 2)));
  maker.copy(sliced(out, 1, 1, 8, 2), maker.binary(Add, sliced(x, 1, 0, 8, 2), sliced(x, 1, 1, 8, 2)));
  maker.output(out);
  EXPECT_EQ(checked(maker).size(), 1);
}

TEST(Fuse, MergesPiecesOfOneResultAcrossOtherPieces) {
  TapeMaker maker;
  const std::vector<View> inputs = {maker.input({3, 8}), maker.input({3, 8})};
  const View out = maker.empty({6, 8});
  for (const int64_t column : {0, 1}) {
    for (const int64_t part : {0, 1}) {
      const View target = sliced(sliced(out, 0, part * 3, part * 3 + 3), 1, column, 8, 2);
      maker.copy(target, maker.negate(sliced(inputs[part], 1, 1 - column, 8, 2)));
    }
  }
  maker.output(out);
  EXPECT_EQ(checked(maker).size(), 1);
}

TEST(Fuse, DoesNotCutAKernelAlongATableThatItBroadcasts) {
  TapeMaker maker;
  const View table = maker.concatenate({maker.input({3}), maker.input({5})}, 0);
  maker.output(maker.negate(maker.binary(Mul, maker.input({6, 8}), table)));
  const std::vector<Step> steps = checked(maker);
  EXPECT_EQ(steps.size(), 2);
  EXPECT_EQ(count_kernels(steps), 1);
}

TEST(Fuse, KeepsAReadBeforeAWriteToOtherElementsOfItsBuffer) {
  TapeMaker maker;
  const View x = maker.input({6, 6});
  maker.update(Add, x, maker.negate(maker.negate(transposed(x, 0, 1))));
  EXPECT_EQ(checked(maker).size(), 2);
}

TEST(Fuse, DoesNotMoveAWriteToAnInputAcrossAnOpThatMayRaise) {
  TapeMaker maker;
  const View x = maker.input({4});
  maker.update(Add, x, maker.input({4}));
  maker.output(maker.opaque(maker.input({4}), {.may_raise = true}));
  maker.update(Mul, x, maker.input({4}));
  EXPECT_EQ(checked(maker).size(), 3);
}

TEST(Fuse, LeavesALoneOpToAten) {
  TapeMaker maker;
  maker.output(maker.opaque(maker.negate(maker.input({4}))));
  EXPECT_EQ(count_kernels(checked(maker)), 0);
}

TEST(Fuse, WritesAResultOverATemporaryThatDies) {
  TapeMaker maker;
  const View hidden = maker.opaque(maker.input({4}));
  maker.output(maker.opaque(maker.negate(maker.binary(Mul, hidden, hidden))));
  EXPECT_THAT(checked(maker)[1].kernel->writes(), ::testing::ElementsAre(hidden.buffer));
}

TEST(Fuse, RandomTapesGiveTheSameBitsInFewerSteps) {
  size_t ops = 0;
  size_t steps = 0;
  for (unsigned seed = 0; seed < 3000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const TapeMaker maker = random_tape(seed, seed % 2 ? Device::Kind::Cuda : Device::Kind::Cpu, 2 + seed % 5);
    ops += maker.tape.ops.size();
    steps += checked(maker).size();
  }
  EXPECT_LT(steps * 4, ops * 3);
}

}  // namespace
}  // namespace respool::testing
