#include <gmock/gmock.h>

#include <thread>

#include "dispatch/registry.h"

namespace respool {
namespace {

using enum Precision;
using ::testing::ElementsAre;

constexpr Processor kCpu{Processor::Kind::Cpu};
constexpr Processor kRadeon{Processor::Kind::Hip, 110};
constexpr Processor kApple{Processor::Kind::Other};
constexpr Processor nvidia(int capability) { return {Processor::Kind::Cuda, capability}; }
constexpr Family kMine = kPytorch + 1;

Demand on(Processor processor, DType dtype = DType::F32) { return {processor, bit_of(dtype)}; }

TEST(Eligibility, FollowsTheTableOfDevices) {
  const Contract any;
  const Contract hopper{.capability = 90};
  const Contract old{.capability = 60};
  const Contract portable{.capability = 120, .hip = true};
  const Contract packed_fma{.approximate_on = {120, 121}};
  const struct {
    const Contract& contract;
    Processor processor;
    DType dtype;
    std::optional<Precision> expected;
  } rows[] = {
      {any, nvidia(70), DType::F32, {}},
      {any, nvidia(70), DType::F16, {}},
      {any, nvidia(75), DType::F32, Exact},
      {any, nvidia(75), DType::F16, Exact},
      {any, nvidia(75), DType::BF16, {}},
      {any, nvidia(80), DType::BF16, Exact},
      {any, nvidia(120), DType::BF16, Exact},
      {any, kCpu, DType::BF16, Exact},
      {any, kRadeon, DType::F32, {}},
      {any, kApple, DType::F32, {}},
      {hopper, nvidia(89), DType::F16, {}},
      {hopper, nvidia(90), DType::F16, Exact},
      {hopper, kCpu, DType::F32, {}},
      {old, nvidia(70), DType::F32, {}},
      {old, nvidia(75), DType::BF16, {}},
      {portable, kRadeon, DType::BF16, Exact},
      {packed_fma, nvidia(100), DType::BF16, Exact},
      {packed_fma, nvidia(120), DType::BF16, Fast},
      {packed_fma, kCpu, DType::BF16, Exact},
  };
  for (const auto& row : rows) {
    EXPECT_EQ(eligible_as(row.contract, on(row.processor, row.dtype)), row.expected) << "row " << &row - rows;
  }
}

TEST(Eligibility, CountsTheTypeOfEveryTensor) {
  const Demand mixed{nvidia(75), bit_of(DType::F32) | bit_of(DType::BF16)};
  EXPECT_FALSE(eligible_as({}, mixed));
  EXPECT_FALSE(eligible_as({.dtypes = bit_of(DType::BF16)}, {nvidia(90), mixed.dtypes}));
  EXPECT_TRUE(eligible_as({.dtypes = mixed.dtypes}, {nvidia(90), mixed.dtypes}));
}

TEST(Eligibility, LeavesGradientsAndSubclassesToPytorch) {
  EXPECT_FALSE(eligible_as({}, {.needs_grad = true}));
  EXPECT_FALSE(eligible_as({}, {.intercepted = true}));
  EXPECT_THAT(Registry().offers(0, {.needs_grad = true}, {}), ElementsAre(Offer{kPytorch}));
}

class Dispatch : public ::testing::Test {
 protected:
  Dispatch() {
    registry.add(0, mine, {Exact});
    registry.add(0, triton, {Strict});
    registry.add(0, kitchen, {Fast});
    registry.add(1, {kMine, 3}, {Exact});
  }

  std::vector<Offer> offers(const Policy& policy, Processor processor = nvidia(90)) const {
    return registry.offers(0, on(processor), policy);
  }

  std::vector<int64_t> key(const Policy& policy) const {
    std::vector<int64_t> words;
    registry.append_key(policy, words);
    return words;
  }

  const Offer native{kNative};
  const Offer pytorch{kPytorch};
  const Offer mine{kMine, 0};
  const Offer triton{kTriton, 1};
  const Offer kitchen{kKitchen, 2};
  Registry registry;
};

TEST_F(Dispatch, AWeakerPrecisionWidensTheOffers) {
  EXPECT_THAT(offers({Exact}), ElementsAre(native, mine, pytorch));
  EXPECT_THAT(offers({Strict}), ElementsAre(native, triton, mine, pytorch));
  EXPECT_THAT(offers({Fast}), ElementsAre(native, kitchen, triton, mine, pytorch));
}

TEST_F(Dispatch, ThePolicyOrdersAndFiltersFamilies) {
  EXPECT_THAT(offers({Strict, {kTriton, kKitchen, kNative}}), ElementsAre(triton, native, pytorch));
  EXPECT_THAT(offers({Fast, {kMine, kPytorch, kNative}}), ElementsAre(mine, pytorch));
}

TEST_F(Dispatch, TheNewestOfAFamilyComesFirst) {
  registry.add(0, {kMine, 4}, {Exact});
  EXPECT_THAT(offers({Exact, {kMine}}), ElementsAre(Offer{kMine, 4}, mine, pytorch));
}

TEST_F(Dispatch, AMissCountsOnItsProcessorAndForItsClass) {
  registry.demote(mine.implementation, nvidia(120), Strict);
  EXPECT_THAT(offers({Exact, {kMine}}, nvidia(120)), ElementsAre(pytorch));
  EXPECT_THAT(offers({Strict, {kMine}}, nvidia(120)), ElementsAre(pytorch));
  EXPECT_THAT(offers({Fast, {kMine}}, nvidia(120)), ElementsAre(mine, pytorch));
  EXPECT_THAT(offers({Exact, {kMine}}, nvidia(90)), ElementsAre(mine, pytorch));
}

TEST_F(Dispatch, TheKeyChangesWithAllThatCanChangeAChoice) {
  EXPECT_NE(key({Exact}), key({Strict}));
  EXPECT_NE(key({Exact, {kNative, kMine}}), key({Exact, {kMine, kNative}}));
  const auto exact = key({Exact});
  const auto fast = key({Fast});
  registry.add(0, {kMine, 4}, {Strict});
  EXPECT_EQ(key({Exact}), exact);
  EXPECT_NE(key({Fast}), fast);
  registry.demote(mine.implementation, kCpu, Exact);
  EXPECT_NE(key({Exact}), exact);
}

TEST_F(Dispatch, AChoiceIsNewOnce) {
  EXPECT_TRUE(registry.is_first_choice(0, kNative, Exact));
  EXPECT_FALSE(registry.is_first_choice(0, kNative, Exact));
  EXPECT_TRUE(registry.is_first_choice(0, kNative, Fast));
  EXPECT_TRUE(registry.is_first_choice(0, kTriton, Exact));
  EXPECT_TRUE(registry.is_first_choice(1, kNative, Exact));
}

TEST(Policy, BelongsToItsThread) {
  std::thread([] { thread_policy().precision = Fast; }).join();
  EXPECT_EQ(thread_policy().precision, Exact);
}

}  // namespace
}  // namespace respool
