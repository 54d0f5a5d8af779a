#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>

#include "core/support/slow_link.h"
#include "stream/budget.h"

namespace respool::stream {
namespace {

using std::chrono::microseconds;
using testing::SlowLink;

constexpr int64_t kUnit = 4096;

int misses_in(Forecast& forecast, const std::vector<WeightId>& uses) {
  return static_cast<int>(std::count_if(uses.begin(), uses.end(), [&](WeightId w) { return !forecast.note(w); }));
}

TEST(Forecast, LearnsAnOrderWithRepeatsAndRunsOnIntoTheNextCall) {
  const std::vector<WeightId> call = {0, 1, 2, 1, 2, 1, 2, 3, 4, 0, 5};
  Forecast forecast;
  misses_in(forecast, {0, 1, 2, 3, 4, 5});
  misses_in(forecast, call);
  misses_in(forecast, call);
  EXPECT_EQ(misses_in(forecast, call), 0);
  for (int64_t i = 0; i < 30; ++i) EXPECT_EQ(forecast.at(forecast.end() + i), call[i % call.size()]);
}

TEST(Forecast, ASkippedBlockCostsAFewMisses) {
  Forecast forecast;
  for (int call = 0; call < 20000; ++call) misses_in(forecast, {0, 1, 2, 3, 4, 5, 6, 7});
  EXPECT_GT(forecast.begin(), 0);
  EXPECT_EQ(misses_in(forecast, {0, 1, 5, 6, 7}), 1);
  EXPECT_LE(misses_in(forecast, {0, 1, 2, 3, 4, 5, 6, 7}), 1);
}

TEST(Placement, SpreadsTheStreamedWeightsEvenly) {
  const std::vector<Candidate> candidates(64, {kUnit, 1, 1});
  const Placement placement = place(candidates, 37 * kUnit);
  EXPECT_EQ(placement.bytes, 37 * kUnit);
  EXPECT_EQ(placement.traffic, 32 * kUnit);
  for (auto first = placement.resident.begin(); first != placement.resident.end(); first += 8) {
    EXPECT_NEAR(std::count(first, first + 8, true), 4, 1);
  }
}

TEST(Placement, StreamsWhereThereIsWorkToHideBehind) {
  std::vector<Candidate> candidates(64, {kUnit, 1, 1});
  for (int i = 0; i < 32; ++i) candidates[i].work = 20;
  const std::vector<bool> resident = place(candidates, 37 * kUnit).resident;
  EXPECT_GE(std::count(resident.begin() + 32, resident.end(), true), 27);
}

TEST(Placement, KeepsTheMostUsedAndNotTheUnused) {
  std::vector<Candidate> candidates(32, {kUnit, 1, 1});
  candidates[9].uses = 30;
  candidates[31].uses = 0;
  const std::vector<bool> resident = place(candidates, ring_for(candidates) + kUnit).resident;
  EXPECT_TRUE(resident[9]);
  EXPECT_EQ(std::count(resident.begin(), resident.end(), true), 1);
  EXPECT_FALSE(place(candidates, 31 * kUnit).resident[31]);
}

TEST(Placement, AGiantStaysRatherThanSizeTheRing) {
  std::vector<Candidate> candidates(100, {kUnit, 1, 1});
  candidates[0].bytes = 30 * kUnit;
  const Placement placement = place(candidates, 50 * kUnit);
  EXPECT_TRUE(placement.resident[0]);
  EXPECT_EQ(placement.traffic, 84 * kUnit);
}

// Weights that are each filled with one byte, on a slow link.
class Streamed {
 public:
  Streamed(Pager& pager, SlowLink& link, int count, int64_t unit = kUnit) : pager_(pager), link_(link) {
    for (int i = 0; i < count; ++i) {
      auto host = std::make_shared<HostCopy>(unit * (1 + i % 3) - i, i % 2 * 4);
      host->mark_halves();  // which counts for the large and even ones
      std::memset(host->overwrite(), i, host->bytes());
      ids_.push_back(pager.add(host));
      hosts_.push_back(std::move(host));
      values_.push_back(static_cast<char>(i));
    }
  }
  Streamed(const Streamed&) = delete;
  Streamed& operator=(const Streamed&) = delete;
  ~Streamed() {
    for (const WeightId id : ids_) pager_.remove(id);
    link_.finish();
  }

  // One op, which checks its weights after the delay, and then adds 1 to the first if it `writes`.
  void use(const std::vector<int>& weights, microseconds delay = {}, bool writes = false) {
    for (const int i : weights) {
      char* address = pager_.acquire(ids_[i], nullptr);
      const bool adds = writes && i == weights[0];
      link_.compute([=, this, bytes = hosts_[i]->bytes(), value = values_[i]] {
        std::this_thread::sleep_for(delay);
        wrong_ += std::count(address, address + bytes, value) != bytes;
        if (adds) std::memset(address, value + 1, bytes);
      });
      values_[i] = static_cast<char>(values_[i] + adds);
    }
    for (const int i : weights) pager_.release(ids_[i], nullptr, writes && i == weights[0]);
  }

  void use_all(microseconds delay = {}) {
    for (int i = 0; i < std::ssize(ids_); ++i) use({i}, delay);
  }

  // A kernel that adds 1 to a weight through an address that it was lent.
  void add_through_pointer(int i) {
    char* address = pager_.lend(ids_[i], nullptr);
    link_.compute([=, bytes = hosts_[i]->bytes(), value = ++values_[i]] { std::memset(address, value, bytes); });
  }

  int wrong() {
    link_.finish();
    return wrong_;
  }

 private:
  Pager& pager_;
  SlowLink& link_;
  std::vector<WeightId> ids_;
  std::vector<std::shared_ptr<HostCopy>> hosts_;
  std::vector<char> values_;
  std::atomic<int> wrong_ = 0;
};

std::shared_ptr<char> spill_on_heap(int64_t bytes) { return {new char[bytes], std::default_delete<char[]>()}; }

struct Delays {
  microseconds upload;
  microseconds compute;
  int64_t pin_limit;
};

class PagerTest : public ::testing::TestWithParam<Delays> {
 protected:
  SlowLink* link_ = new SlowLink(64 * kUnit, GetParam().upload);
  Pager pager_{std::unique_ptr<Link>(link_), {GetParam().pin_limit}, spill_on_heap};
  Streamed weights_{pager_, *link_, 30};
};

TEST_P(PagerTest, W1EachWeightIsUploadedOnceACallAndReadWhole) {
  pager_.set_phase(Pager::Phase::Calling);
  pager_.arrange(0, pager_.position());
  const int64_t first = pager_.position();
  weights_.use_all(GetParam().compute);
  pager_.arrange(30 * kUnit, first);
  for (const int stray : {20, 7, 28, 13}) weights_.use({stray});
  weights_.use_all(GetParam().compute);
  weights_.use_all(GetParam().compute);
  weights_.use_all(GetParam().compute);
  const Pager::Usage before = pager_.usage();
  for (int call = 0; call < 4; ++call) weights_.use_all(GetParam().compute);
  EXPECT_EQ(weights_.wrong(), 0);
  EXPECT_NEAR(pager_.usage().uploaded - before.uploaded, 4 * (before.weights - before.resident), before.ring);
  EXPECT_EQ(pager_.usage().spilled, 0);
  EXPECT_EQ(link_->size(), 30 * kUnit);
  EXPECT_LE(before.pinned, GetParam().pin_limit);
}

TEST_P(PagerTest, W2W6AnyOrderOfUsesEditsAndLayouts) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  int next = 0;
  for (int step = 0; step < 600; ++step) {
    if (step % 25 == 0) {
      const auto capacity = static_cast<int64_t>(random() % 80) * kUnit;  // at times more than the device has
      pager_.set_phase(static_cast<Pager::Phase>(random() % 3));
      pager_.arrange(capacity, pager_.position() - 40, random() % 2 == 0);
      EXPECT_LE(link_->size(), std::max(capacity, round_up(pager_.smallest_arena(), kUnit)));
    }
    std::vector<int> weights;
    next = random() % 6 == 0 ? static_cast<int>(random() % 30) : next;
    for (int count = random() % 16 == 0 ? 6 : 1; count > 0; --count) weights.push_back(next++ % 30);
    weights_.use(weights, GetParam().compute, random() % 8 == 0);
  }
  pager_.close();
  EXPECT_EQ(link_->size() + pager_.usage().pinned, 0);
  weights_.use_all();
  EXPECT_EQ(weights_.wrong(), 0);
  EXPECT_GT(pager_.usage().spilled, 0);
}

TEST_P(PagerTest, TheLastWeightsThatWereLentArePinnedUntilTheNextCall) {
  weights_.add_through_pointer(2);
  EXPECT_GE(pager_.usage().pinned, 3 * kUnit);
  for (int i = 0; i < 30; ++i) weights_.add_through_pointer(i);
  EXPECT_EQ(pager_.usage().pinned < pager_.usage().weights, GetParam().pin_limit == 0);
  pager_.set_phase(Pager::Phase::Calling);
  EXPECT_LE(pager_.usage().pinned, GetParam().pin_limit);
  pager_.arrange(30 * kUnit, pager_.position());
  weights_.use_all(GetParam().compute);
  EXPECT_EQ(weights_.wrong(), 0);
}

INSTANTIATE_TEST_SUITE_P(Stream, PagerTest,
                         ::testing::Values(Delays{microseconds(150), {}, kUnlimited},
                                           Delays{{}, microseconds(150), kUnlimited}, Delays{microseconds(50), {}, 0},
                                           Delays{{}, microseconds(150), 0}));

TEST(Pager, CompressedWeightsSurviveAnyOrderOfUsesEditsLoansAndLayouts) {
  constexpr int64_t kLarge = 80 * kUnit;
  for (const HostTerms host : {HostTerms{}, HostTerms{(32 << 20) + 9 * kLarge}, HostTerms{.is_devices = true}}) {
    auto* link = new SlowLink(64 * kLarge, microseconds(50));
    Pager pager(std::unique_ptr<Link>(link), host, spill_on_heap);
    Streamed weights(pager, *link, 24, kLarge);
    pager.set_phase(Pager::Phase::Calling);
    pager.arrange(0, pager.position());
    int64_t uploaded = kUnlimited;
    for (int call = 0; call < 1000 && uploaded > pager.usage().weights * 9 / 10 && host.pin_limit == kUnlimited;
         ++call) {
      const int64_t before = pager.usage().uploaded;
      weights.use_all();
      uploaded = pager.usage().uploaded - before;
    }
    EXPECT_TRUE(uploaded <= pager.usage().weights * 9 / 10 || host.pin_limit != kUnlimited);

    std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
    for (int step = 0; step < 1200; ++step) {
      if (step % 200 == 199)
        pager.arrange(static_cast<int64_t>(random() % 40) * kLarge, pager.position() - 40, step % 3 == 0);
      if (random() % 50 == 0) weights.add_through_pointer(static_cast<int>(random() % 24));
      pager.set_phase(Pager::Phase::Calling);
      weights.use({random() % 9 == 0 ? static_cast<int>(random() % 24) : step % 24}, {}, random() % 30 == 0);
      EXPECT_LE(pager.usage().pinned, host.pin_limit);
    }
    pager.close();
    EXPECT_EQ(pager.usage().pinned, 0);
    weights.use_all();
    EXPECT_EQ(weights.wrong(), 0);
  }
}

// An allocator that keeps what is freed.
struct CachingMeter final : Meter {
  Reading reading;
  int64_t elsewhere = 0;

  Reading read() override { return reading; }
  void trim() override { reading.held = reading.live; }
  int64_t in_use() override { return elsewhere + reading.held + link->size(); }
  int64_t margin(int64_t) const override { return kUnit; }

  SlowLink* link = nullptr;
};

class BudgetTest : public ::testing::Test {
 protected:
  static constexpr int64_t kBudget = 48 * kUnit;

  // Returns the most memory that was in use at once.
  int64_t call(int64_t elements, int64_t activations, bool replays = false) {
    meter_->link = link_;
    budget_.begin(caller_, {false, {elements}});
    if (!replays) budget_.before_python();
    meter_->reading.held = std::max(meter_->reading.held, activations);
    const int64_t most = meter_->in_use();
    budget_.watch();
    weights_.use_all();
    minimum_ = budget_.end(true);
    return most;
  }

  SlowLink* link_ = new SlowLink(1 << 20, {});
  CachingMeter* meter_ = new CachingMeter;
  Budget budget_{kBudget, std::unique_ptr<Meter>(meter_), std::unique_ptr<Link>(link_), {}, spill_on_heap};
  Streamed weights_{budget_.pager(), *link_, 30};
  Budget::Caller caller_;
  std::optional<Minimum> minimum_;
};

TEST_F(BudgetTest, W9CallsOfAnySizeFitFromTheFirstAndLeaveLittleIdle) {
  for (const int64_t elements : {2, 3, 6, 1, 5}) {
    const int64_t activations = elements * elements * kUnit;
    EXPECT_LE(call(elements, activations), kBudget);
    EXPECT_LE(call(elements, activations), kBudget);
    EXPECT_GE(call(elements, activations), kBudget - 3 * kUnit);
  }
  EXPECT_EQ(weights_.wrong(), 0);
}

TEST_F(BudgetTest, W9WeightsGiveWayToWhatWasNotForeseen) {
  for (int i = 0; i < 3; ++i) call(1, kUnit);
  call(1, 20 * kUnit);
  EXPECT_LE(meter_->in_use(), kBudget);
  call(1, 20 * kUnit);
  EXPECT_LE(call(1, 20 * kUnit), kBudget);
}

TEST_F(BudgetTest, W9WeightsTakeWhatAReplaySavesUntilPythonRunsAgain) {
  for (int i = 0; i < 3; ++i) call(1, 30 * kUnit);
  for (int i = 0; i < 5; ++i) EXPECT_LE(call(1, 10 * kUnit, true), kBudget);
  EXPECT_GE(call(1, 10 * kUnit, true), kBudget - 3 * kUnit);
  EXPECT_LE(call(1, 30 * kUnit), kBudget);
  EXPECT_EQ(weights_.wrong(), 0);
}

TEST_F(BudgetTest, StatesTheMinimum) {
  call(1, 60 * kUnit);
  EXPECT_EQ(minimum_.value_or(Minimum{}).total(), budget_.pager().smallest_arena() + 61 * kUnit);
}

TEST_F(BudgetTest, MakesRoomOnlyIfThereIsAny) {
  for (int i = 0; i < 3; ++i) call(1, 8 * kUnit);
  budget_.begin(caller_, {false, {1}});
  EXPECT_FALSE(budget_.make_room(0, 40 * kUnit));
  EXPECT_TRUE(budget_.make_room(0, 20 * kUnit));
  EXPECT_LE(link_->size(), kBudget - 28 * kUnit);
  EXPECT_EQ(budget_.claim_for_graphs(), nullptr);
  weights_.use_all();
  budget_.end(true);
  EXPECT_GE(call(1, 8 * kUnit), kBudget - 3 * kUnit);
}

}  // namespace
}  // namespace respool::stream
