#include <gmock/gmock.h>

#include "core/support/tapes.h"
#include "plan/fusion.h"

// What keeps the planner's work in proportion to the length of a tape.
namespace respool::testing {
namespace {

using enum Opcode;

constexpr int kLongTape = 2000;

TEST(LongTapes, CopiesOfOneValueShareKernelsOfBoundedStores) {
  TapeMaker maker;
  const View x = maker.input({1, 4});
  const View out = maker.empty({kLongTape, 4});
  for (int i = 0; i < kLongTape; ++i) maker.copy(sliced(out, 0, i, i + 1), x);
  maker.output(out);
  const std::vector<Step> steps = checked(maker);
  EXPECT_EQ(steps.size(), divide_up(kLongTape, kMaxStores));
  for (const Step& step : steps) EXPECT_LE(step.kernel->stores.size(), kMaxStores);
}

TEST(LongTapes, SliceWritesThatTakeTurnsStillFillTheirKernels) {
  constexpr int kRows = 8 * kMaxStores;
  TapeMaker maker;
  const View x = maker.input({kRows, 4});
  const View y = maker.input({4, kRows});
  const View by_rows = maker.empty({kRows, 4});
  const View by_columns = maker.empty({4, kRows});
  for (int i = 0; i < kRows; ++i) {
    maker.copy(sliced(by_rows, 0, i, i + 1), sliced(x, 0, i, i + 1));
    maker.copy(sliced(by_columns, 1, i, i + 1), sliced(y, 1, i, i + 1));
  }
  maker.output(by_rows);
  maker.output(by_columns);
  EXPECT_EQ(checked(maker).size(), 2 * kRows / kMaxStores);
}

TEST(LongTapes, AChainOfCopiesBecomesKernelsOfBoundedOps) {
  TapeMaker maker;
  View x = maker.input({4});
  for (int i = 0; i < kLongTape; ++i) x = maker.concatenate({x}, 0);
  maker.output(x);
  const std::vector<Step> steps = checked(maker);
  EXPECT_EQ(steps.size(), divide_up(kLongTape, kMaxOps));
  for (const Step& step : steps) EXPECT_LE(step.kernel->ops.size(), kMaxOps);
}

TEST(LongTapes, EachNormOfADeepStackIsOneKernel) {
  TapeMaker maker;
  const View bias = maker.input({16});
  View x = maker.input({3, 16});
  for (int i = 0; i < kLongTape; ++i) {
    x = maker.opaque(maker.normalize(maker.binary(Add, x, bias), {Reduction::Method::CascadeSum, 16, 4}));
  }
  maker.output(x);
  EXPECT_EQ(count_kernels(checked(maker)), kLongTape);
}

// Differs from others by a number, and counts its comparisons.
struct CountedCall final : Call {
  CountedCall(int number, int& comparisons) : number(number), comparisons(&comparisons) {}
  bool same_as(const Call& other) const override {
    ++*comparisons;
    return number == static_cast<const CountedCall&>(other).number;
  }
  size_t hash() const override { return number; }

  int number;
  int* comparisons;
};

TEST(LongTapes, ARepeatedOpIsComparedOnlyWithItsDuplicate) {
  TapeMaker maker;
  const View x = maker.input({4});
  int comparisons = 0;
  for (int i = 0; i < 2 * kLongTape; ++i) {
    maker.opaque(x);
    maker.tape.ops.back().call = std::make_shared<CountedCall>(i % kLongTape, comparisons);
  }
  merge_repeated_ops(maker.tape, false);
  EXPECT_EQ(maker.tape.ops.size(), kLongTape);
  EXPECT_EQ(comparisons, kLongTape);
}

TEST(LongTapes, AChainThatUnfixesLinkByLinkLeavesOtherConstantsFolded) {
  TapeMaker maker;
  const View x = maker.input({4});
  const View table = maker.opaque(maker.constant({4}, 2), {}, "table");
  maker.update(Add, x, table);
  // A shift register: each cell is read before it is written, and only the first is read by an op that stays.
  std::vector<View> cells(kLongTape);
  for (View& cell : cells) cell = maker.constant({4}, 1);
  maker.update(Add, x, cells[0]);
  for (int i = 0; i + 1 < kLongTape; ++i) maker.copy(cells[i], cells[i + 1]);
  fold_constants(maker.tape);
  EXPECT_EQ(maker.tape.buffers[table.buffer].kind, Buffer::Kind::Constant);
  for (int i = 0; i + 1 < kLongTape; ++i) EXPECT_EQ(maker.tape.buffers[cells[i].buffer].kind, Buffer::Kind::Temporary);
}

TEST(LongTapes, ScratchOfAStreamThatNeverWaitsIsReleasedAtTheNextHostStep) {
  TapeMaker maker(Device::Kind::Cuda);
  const View x = maker.input({4});
  std::vector<BufferId> handed_over;
  for (int i = 0; i < kLongTape; ++i) {
    const View made = maker.opaque(x);
    handed_over.push_back(made.buffer);
    maker.output(maker.opaque(made));
  }
  maker.output(maker.opaque(x, {.syncs = true}));
  std::vector<Step> steps = maker.fused();
  mark_host_steps(maker.tape, steps);
  Schedule slots(steps.size());
  for (int s = 1; s < 2 * kLongTape; s += 2) slots[s] = {.stream = 1, .waits = {s - 1}};
  place_scratch(maker.tape, steps, slots);
  EXPECT_EQ(slots.back().releases, handed_over);
}

}  // namespace
}  // namespace respool::testing
