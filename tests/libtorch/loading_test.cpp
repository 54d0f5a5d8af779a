#include <respool/weights.h>

#include "support.h"

namespace respool::testing {
namespace {

class Loading : public OnEachDevice {};

TEST_P(Loading, FillsMetaAndRealTensorsInTheirOwnTypes) {
  const NamedTensors stored = read_weights(cases());
  const at::Tensor weight = at::empty({64}, at::TensorOptions(at::kMeta).dtype(at::kHalf));
  const at::Tensor transposed = at::zeros({16, 4}).t();
  const auto unused = load_weights({{"weight", weight}, {"head_weight", transposed}, {"none", {}}}, cases(), device());
  EXPECT_TRUE(same(weight, stored.at("weight").to(device(), at::kHalf)));
  EXPECT_TRUE(same(transposed, stored.at("head_weight").to(device())));
  EXPECT_EQ(transposed.stride(0), 1);
  EXPECT_EQ(unused.size(), stored.size() - 2);
}

TEST_P(Loading, FailsWithTheFileAndTheTensorAndChangesNothing) {
  const at::Tensor weight = at::zeros({64}, device());
  const auto load_with = [&](const char* name, bool strict = true) {
    load_weights({{"weight", weight}, {name, noise({3})}}, cases(), std::nullopt, strict);
  };
  EXPECT_THAT([&] { load_with("bias"); }, fails_with<std::runtime_error>(cases() + ": tensor bias"));
  EXPECT_THAT([&] { load_with("absent"); }, fails_with<std::runtime_error>("absent"));
  EXPECT_THAT([&] { read_weights(cases("none")); }, fails_with<std::runtime_error>(cases("none")));
  EXPECT_FALSE(weight.any().item<bool>());
  load_with("absent", false);
  EXPECT_TRUE(weight.all().item<bool>());
}

INSTANTIATE_TEST_SUITE_P(Library, Loading, ::testing::Values("cpu", "cuda"));

}  // namespace
}  // namespace respool::testing
