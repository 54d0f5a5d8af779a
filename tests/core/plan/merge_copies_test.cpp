#include <gmock/gmock.h>

#include "core/support/tapes.h"

namespace respool::testing {
namespace {

// Runs the pass, expects the results of the unfused ops, and returns the number of stores that it has dropped.
int64_t checked_merge(const TapeMaker& maker) {
  const auto count_stores = [&](const std::vector<Step>& steps) {
    int64_t stores = 0;
    for (const Step& step : steps) stores += std::ssize(step.writes(maker.tape));
    return stores;
  };
  std::vector<Step> steps = maker.fused();
  const int64_t before = count_stores(steps);
  merge_copies(maker.tape, steps);
  Memory expected(maker.tape);
  expected.run_unfused(maker);
  EXPECT_THAT(differences(maker.tape, expected, run_steps(maker, maker.tape, steps)), ::testing::IsEmpty());
  return before - count_stores(steps);
}

// A residual is kept in one layout, while an op takes and gives the other.
struct MergeCopies : ::testing::Test {
  TapeMaker maker{Device::Kind::Cuda};
  View residual = maker.binary(Opcode::Div, maker.input({12, 20}), maker.input({12, 20}));
  View copy = maker.empty({20, 12});
  View result;

  MergeCopies() {
    maker.copy(copy, transposed(residual, 0, 1));
    result = maker.opaque(copy);
  }

  void add_residual() { maker.output(maker.negate(maker.binary(Opcode::Add, transposed(result, 0, 1), residual))); }
};

TEST_F(MergeCopies, AKernelReadsTheLayoutThatIsStoredAnyway) {
  add_residual();
  EXPECT_EQ(checked_merge(maker), 1);
}

TEST_F(MergeCopies, NotIfTheCopyChangesMeanwhile) {
  maker.update(Opcode::Add, copy, result);
  maker.output(maker.opaque(copy));
  add_residual();
  EXPECT_EQ(checked_merge(maker), 0);
}

TEST_F(MergeCopies, NotIfAnOpNeedsTheFirstLayout) {
  add_residual();
  maker.output(maker.opaque(residual));
  EXPECT_EQ(checked_merge(maker), 0);
}

TEST_F(MergeCopies, NotIfTheKernelWouldThenTranspose) {
  const View row = reshaped(sliced(result, 0, 0, 1), {12, 1});
  maker.output(maker.negate(maker.binary(Opcode::Add, residual, row)));
  EXPECT_EQ(checked_merge(maker), 0);
}

TEST(MergeCopiesAtRandom, ResultsStayTheSame) {
  for (unsigned seed = 0; seed < 2000; ++seed) checked_merge(random_tape(seed, Device::Kind::Cuda, 2 + seed % 5));
}

}  // namespace
}  // namespace respool::testing
