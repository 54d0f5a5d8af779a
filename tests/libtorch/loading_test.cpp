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

TEST_P(Loading, UnpacksGgufBelowAPrefix) {
  const std::filesystem::path path = std::filesystem::path(cases()).replace_filename("packed.gguf");
  const NamedTensors stored = read_weights(path);
  EXPECT_EQ(stored.at("net.weight").sizes(), at::IntArrayRef({2, 36}));
  const at::Tensor weight = at::zeros({2, 64}, device());
  EXPECT_THAT(load_weights({{"weight", weight}}, path), ::testing::ElementsAre("expected"));
  EXPECT_TRUE(same(weight, stored.at("expected").to(device())));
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

TEST_P(Loading, ViewsHeldElsewhereHaveTheNewValues) {
  const at::Tensor stored = read_weights(cases()).at("weight");
  for (const at::Device start : {device(), at::Device(at::kCPU)}) {
    const at::Tensor weight = at::zeros({64}, start);
    const at::Tensor tail = weight.slice(0, 60);
    load_weights({{"weight", weight}}, cases(), device());
    EXPECT_TRUE(same(weight, stored.to(device())));
    EXPECT_TRUE(same(tail, stored.slice(0, 60).to(start)));
  }
}

TEST_P(Loading, RefusesAMetaTensorWithAViewElsewhere) {
  const at::Tensor weight = at::empty({8, 8}, at::kMeta).view({64});
  at::Tensor tail = weight.slice(0, 60);
  const auto load = [&] { load_weights({{"weight", weight}}, cases(), device()); };
  EXPECT_THAT(load, fails_with<std::runtime_error>("tensor weight: a view of it"));
  tail.reset();
  load();
  EXPECT_TRUE(same(weight, read_weights(cases(), device()).at("weight")));
}

INSTANTIATE_TEST_SUITE_P(Library, Loading, ::testing::Values("cpu", "cuda"));

}  // namespace
}  // namespace respool::testing
