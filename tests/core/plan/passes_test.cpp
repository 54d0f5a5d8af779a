#include <gmock/gmock.h>

#include <set>

#include "core/support/tapes.h"
#include "tuning/backoff.h"
#include "tuning/graph_choice.h"
#include "tuning/parts_trial.h"
#include "tuning/payoff.h"

namespace respool::testing {
namespace {

using enum Opcode;
using ::testing::ElementsAre;

std::vector<std::string> names(const Tape& tape) {
  std::vector<std::string> found;
  found.reserve(tape.ops.size());
  for (const Op& op : tape.ops) found.push_back(op.name);
  return found;
}

TEST(RemoveDeadOps, KeepsOutputsWritesAndEffects) {
  TapeMaker maker;
  const View x = maker.input({4});
  maker.opaque(maker.opaque(x, {}, "unused"), {}, "unused");
  maker.opaque(x, {.random = true}, "random");
  maker.opaque(maker.opaque(x, {}, "feeds"), {.host_read = true}, "read");
  maker.opaque(x, {.may_raise = true}, "index");
  maker.update(Add, x, x);
  maker.output(maker.negate(x));
  remove_dead_ops(maker.tape);
  EXPECT_THAT(names(maker.tape), ElementsAre("random", "feeds", "read", "index", "update", "neg"));
}

TEST(MergeRepeatedOps, MergesChainsButNotAcrossAWrite) {
  TapeMaker maker;
  const View x = maker.input({4});
  const View first = maker.opaque(maker.negate(x));
  const View second = maker.opaque(maker.negate(x));
  maker.update(Add, x, second);
  maker.output(maker.binary(Add, maker.negate(x), first));
  merge_repeated_ops(maker.tape, false);
  ASSERT_EQ(maker.tape.ops.size(), 5);
  EXPECT_EQ(maker.tape.ops[2].args[1], first);
}

TEST(MergeRepeatedOps, LeavesDrawsOutputsAndChangedResultsApart) {
  TapeMaker maker;
  const View x = maker.input({4});
  maker.opaque(x, {.random = true});
  maker.opaque(x, {.random = true});
  maker.output(maker.negate(x));
  maker.output(maker.negate(x));
  maker.update(Add, maker.opaque(x, {}, "other"), x);
  maker.opaque(x, {}, "other");
  merge_repeated_ops(maker.tape, false);
  EXPECT_EQ(maker.tape.ops.size(), 7);
}

TEST(FoldConstants, FoldsWhatNoInputReachesAndDropsItsHostRead) {
  TapeMaker maker;
  const View table = maker.opaque(maker.constant({4}, 2), {}, "table");
  maker.opaque(table, {.host_read = true}, "read");
  maker.output(maker.opaque(maker.binary(Add, maker.input({4}), table), {}, "last"));
  const Tape prologue = fold_constants(maker.tape);
  EXPECT_THAT(names(prologue), ElementsAre("full", "table"));
  EXPECT_EQ(maker.tape.ops.size(), 2);
  EXPECT_EQ(maker.tape.buffers[table.buffer].kind, Buffer::Kind::Constant);
}

TEST(FoldConstants, LeavesWhatIsReturnedDrawnOrChangedAfterARead) {
  TapeMaker maker;
  const View x = maker.input({4});
  maker.output(maker.constant({4}, 1));
  const View total = maker.constant({4}, 0);
  maker.update(Add, total, x);
  const View late = maker.constant({4}, 3);
  maker.update(Add, x, late);
  maker.update(Mul, late, late);
  maker.update(Add, x, maker.opaque(late, {.random = true}));
  EXPECT_TRUE(fold_constants(maker.tape).ops.empty());
}

TEST(MakePlan, PassesCanBeSwitchedOff) {
  TapeMaker maker;
  maker.opaque(maker.input({4}));
  EXPECT_TRUE(make_plan(maker.tape, {}).steps.empty());
  PlanOptions options;
  options.remove_dead_ops = false;
  EXPECT_EQ(make_plan(maker.tape, options).steps.size(), 1);
}

TEST(Schedule, PutsIndependentBranchesOnSeparateStreams) {
  TapeMaker maker(Device::Kind::Cuda);
  const View x = maker.opaque(maker.input({64}));
  const View q = maker.opaque(x, {}, "q");
  maker.output(maker.binary(Add, q, maker.opaque(x, {}, "k")));
  const Plan plan = make_plan(maker.tape, {});
  EXPECT_NE(plan.parallel[1].stream, plan.parallel[2].stream);
  EXPECT_THAT(plan.parallel[2].waits, ElementsAre(0));
  EXPECT_THAT(plan.serial[3].releases, ElementsAre(x.buffer));
  EXPECT_EQ(peak_scratch(plan), 3 * 64 * 4);
}

// For each step, all the steps that have finished when it starts.
std::vector<std::set<int>> predecessors(const Plan& plan) {
  std::vector<std::set<int>> before(plan.steps.size());
  for (int s = 0; s < std::ssize(before); ++s) {
    const ScheduledStep& slot = plan.parallel[s];
    for (int e = 0; e < s; ++e) {
      const bool ordered = plan.parallel[e].stream == slot.stream || plan.steps[e].on_host || plan.steps[s].on_host ||
                           std::count(slot.waits.begin(), slot.waits.end(), e) > 0;
      if (!ordered) continue;
      before[s].insert(e);
      before[s].insert(before[e].begin(), before[e].end());
    }
  }
  return before;
}

bool has(const std::vector<BufferId>& buffers, BufferId b) { return std::count(buffers.begin(), buffers.end(), b) > 0; }

TEST(Schedule, OrdersEveryConflictAndEveryReuseOfScratch) {
  int on_side_lanes = 0;
  int releases = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    TapeMaker maker = random_tape(seed, Device::Kind::Cuda, 4);
    maker.tape.ops[seed % maker.tape.ops.size()].traits.syncs = true;
    PlanOptions options;
    options.remove_dead_ops = false;
    const Plan plan = make_plan(maker.tape, options);
    const auto before = predecessors(plan);
    const int count = static_cast<int>(plan.steps.size());
    for (BufferId b = 0; b < std::ssize(plan.tape.buffers); ++b) {
      std::vector<int> users;
      bool released = false;
      for (int s = 0; s < count; ++s) {
        if (has(plan.parallel[s].releases, b)) {
          released = true;
          ++releases;
        }
        const bool uses = has(plan.steps[s].touches(plan.tape), b);
        ASSERT_FALSE(released && uses);
        for (int user : users) {
          const bool may_reuse = released && plan.parallel[s].stream == plan.parallel[users[0]].stream;
          const bool conflicts =
              uses && (has(plan.steps[s].writes(plan.tape), b) || has(plan.steps[user].writes(plan.tape), b));
          ASSERT_TRUE(!(may_reuse || conflicts) || before[s].contains(user)) << "buffer " << b << ", step " << s;
        }
        if (uses) users.push_back(s);
      }
    }
    for (const ScheduledStep& slot : plan.parallel) on_side_lanes += slot.stream > 0;
  }
  EXPECT_GT(on_side_lanes, 500);
  EXPECT_GT(releases, 500);
}

int rest_length(Backoff& backoff) {
  int calls = 0;
  while (backoff.tick()) ++calls;
  return calls;
}

TEST(Backoff, CoolsDownLongerEachTimeUntilReplaysPayItBack) {
  Backoff backoff;
  EXPECT_FALSE(backoff.penalize(Backoff::kFallback));
  EXPECT_TRUE(backoff.penalize(Backoff::kFallback));
  EXPECT_EQ(rest_length(backoff), 32);
  EXPECT_TRUE(backoff.penalize(Backoff::kFallback));
  EXPECT_EQ(rest_length(backoff), 128);
  for (int i = 0; i < 512; ++i) backoff.replayed();
  EXPECT_FALSE(backoff.penalize(Backoff::kFallback));
  EXPECT_TRUE(backoff.penalize(Backoff::kFallback));
  EXPECT_EQ(rest_length(backoff), 32);
}

TEST(Plan, IsLaunchBoundOnlyIfItsStepsAreSmallAndOnTheDevice) {
  const auto chain = [](int64_t elements, Traits traits) {
    TapeMaker maker(Device::Kind::Cuda);
    maker.output(maker.opaque(maker.opaque(maker.input({elements}), traits)));
    return make_plan(maker.tape, {});
  };
  EXPECT_TRUE(is_launch_bound(chain(1 << 16, {})));
  EXPECT_FALSE(is_launch_bound(chain(1 << 22, {})));
  EXPECT_FALSE(is_launch_bound(chain(1 << 16, {.syncs = true})));
}

TEST(GraphChoice, CapturesOnlySeveralStepsThatAreShortOrSureToGain) {
  EXPECT_TRUE(GraphChoice(3000, {.steps = 100}).is_worth_capturing());
  EXPECT_FALSE(GraphChoice(5000, {.steps = 100}).is_worth_capturing());
  EXPECT_TRUE(GraphChoice(5000, {.steps = 100, .graph_is_sure = true}).is_worth_capturing());
  EXPECT_FALSE(GraphChoice(10, {.steps = 3, .graph_is_sure = true}).is_worth_capturing());
}

TEST(GraphChoice, TakesAnyGainThatCostsNoMemory) {
  GraphChoice choice(1000, {.steps = 100});
  EXPECT_FALSE(choice.offer(1001));
  EXPECT_TRUE(choice.offer(990));
  EXPECT_FALSE(choice.offer(980));
  EXPECT_EQ(choice.best_time(), 990);
  EXPECT_TRUE(choice.offer(960));
  EXPECT_EQ(choice.best_time(), 960);
}

TEST(GraphChoice, AsksMoreOfAGraphUnderABudget) {
  GraphChoice choice(1000, {.steps = 100, .has_budget = true});
  EXPECT_FALSE(choice.offer(990));
  EXPECT_TRUE(choice.offer(970));
}

TEST(GraphChoice, KeepsASureGraphWhateverItsTime) {
  GraphChoice choice(1000, {.steps = 100, .graph_is_sure = true});
  EXPECT_TRUE(choice.offer(3000));
  EXPECT_FALSE(choice.offer(3000));
}

// Returns how many of the calls ran without the parts.
int run_trials(PartsTrial& trial, int calls, double time_with_parts) {
  int plain = 0;
  for (int i = 0; i < calls; ++i) {
    const PartsTrial::Turn turn = trial.next();
    if (turn.is_timed) trial.add(turn, turn.with_parts ? time_with_parts : 1000);
    plain += !turn.with_parts;
  }
  return plain;
}

TEST(PartsTrial, CostsFewCallsWhereThePartsGain) {
  PartsTrial trial;
  EXPECT_LE(run_trials(trial, 10000, 700), 6);
  EXPECT_FALSE(trial.are_slower());
}

TEST(PartsTrial, StopsPartsThatLoseUntilTheyWinAgain) {
  PartsTrial trial;
  EXPECT_GT(run_trials(trial, 1000, 1200), 700);
  EXPECT_TRUE(trial.are_slower());
  run_trials(trial, 1000, 700);
  EXPECT_FALSE(trial.are_slower());
}

TEST(Payoff, KeepsAPlanWhoseTimedReplaysBeatTheEstimate) {
  Payoff payoff;
  payoff.verified(50);
  int timed = 0;
  for (int call = 0; call < 100; ++call) {
    ASSERT_FALSE(payoff.wants_eager_time());
    timed += payoff.wants_replay_time();
    payoff.replayed(payoff.wants_replay_time() ? 20 : 1000);
  }
  EXPECT_EQ(timed, 1);
}

TEST(Payoff, DropsAPlanOnlyAfterMoreEagerCallsConfirmThatItIsSlower) {
  for (const double eager_time : {50.0, 200.0}) {
    Payoff payoff;
    payoff.verified(50);
    while (!payoff.wants_eager_time()) payoff.replayed(100);
    EXPECT_EQ(payoff.replays(), 32);
    EXPECT_FALSE(payoff.has_failed());
    while (payoff.wants_eager_time()) payoff.ran_eager(eager_time);
    EXPECT_EQ(payoff.has_failed(), eager_time < 100);
  }
}

}  // namespace
}  // namespace respool::testing
