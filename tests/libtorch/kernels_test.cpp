#include <respool/kernels.h>
#include <respool/weights.h>

#include "support.h"

namespace respool::testing {
namespace {

using namespace kernels;

class Kernels : public OnEachDevice {};

struct Case {
  std::string name;
  std::string first;
  std::function<Tensor(const Tensor&, bool in_place)> call;
};

// As in run.py.
std::vector<Case> cases_on(NamedTensors& t) {
#define EITHER(kernel, ...) \
  [&](const Tensor& x, bool in_place) { return (in_place ? kernel##_ : kernel)(x, __VA_ARGS__); }
  return {
      {"rms_norm", "x", EITHER(rms_norm, t["weight"], 1e-6)},
      {"layer_norm_modulate", "x", EITHER(layer_norm_modulate, t["row"], t["other"], t["weight"], t["bias"], 1e-5, {})},
      {"layer_norm_modulate wide", "x", EITHER(layer_norm_modulate, t["rows"].to(at::kFloat), {}, {}, {}, 1e-6, {4})},
      {"rms_norm_modulate", "x", EITHER(rms_norm_modulate, t["rows"], t["rows"], t["weight"], 1e-6, {2, 7, 3})},
      {"scale_shift", "x", EITHER(scale_shift, t["weight"], t["bias"], {})},
      {"gated_residual", "x", EITHER(gated_residual, t["other"], t["rows"], {4})},
      {"swiglu", "x", EITHER(swiglu, t["other"])},
      {"swiglu packed", "x", EITHER(swiglu, {})},
      {"geglu", "x", EITHER(geglu, t["other"], Gelu::Tanh)},
      {"rope", "heads", EITHER(rope, t["cos"], t["sin"], Pairs::Interleaved)},
      {"rope complex", "heads",
       EITHER(rope, at::complex(t["cos"].to(at::kFloat), t["sin"].to(at::kFloat)), {}, Pairs::Interleaved)},
      {"rope full tables", "heads",
       EITHER(rope, at::cat({t["cos"], t["sin"]}, -1), at::cat({t["sin"], t["cos"]}, -1), Pairs::Halves)},
      {"rms_norm_rope", "heads", EITHER(rms_norm_rope, t["head_weight"], t["cos"], t["sin"], Pairs::Halves, 1e-6)},
      {"group_norm_silu", "x", EITHER(group_norm_silu, 3, t["channels"], t["channels"], 1e-5)},
  };
#undef EITHER
}

TEST_P(Kernels, GiveTheBitsOfPythons) {
  // Where many kinds have not yet repaid their plans, each must come more often to get one.
  constexpr int kMostCalls = 600;
  for (const char* dtype : {"float32", "bfloat16"}) {
    NamedTensors tensors = read_weights(cases(dtype), device());
    for (const Case& test : cases_on(tensors)) {
      for (const bool in_place : {false, true}) {
        SCOPED_TRACE(test.name + (in_place ? "_ in " : " in ") + dtype);
        const int64_t before = replayed_calls();
        for (int call = 0; call < kMostCalls && replayed_calls() == before; ++call) {
          const Tensor x = tensors[test.first].clone();
          const Tensor result = test.call(x, in_place);
          ASSERT_TRUE(same(result, tensors[test.name]));
          ASSERT_EQ(result.is_alias_of(x), in_place);
        }
        EXPECT_GT(replayed_calls(), before);
      }
    }
  }
}

TEST_P(Kernels, NameBothSidesOfAMismatch) {
  const Tensor x = noise({2, 6, 8});
  EXPECT_THAT([&] { rms_norm(x, noise({7})); }, fails_with<c10::ValueError>("weight has shape [7], but x has shape"));
  EXPECT_THAT([&] { scale_shift(x, noise({2, 8})); }, fails_with<c10::ValueError>("scale has shape [2, 8]"));
  EXPECT_THAT([&] { scale_shift(x, x, {}, {4}); }, fails_with<c10::ValueError>("segments is [4]"));
  EXPECT_THAT([&] { swiglu(x.to(at::kHalf), x.to(at::kBFloat16)); }, fails_with<c10::TypeError>("but x is Half"));
  EXPECT_THAT([&] { swiglu(x, x.to(at::kMeta)); }, fails_with<c10::ValueError>("up is on meta"));
  EXPECT_THAT([&] { rope(x, x, {}, Pairs::Halves); }, fails_with<c10::ValueError>("expected real cos and sin"));
  EXPECT_THAT([&] { group_norm_silu(x, 4); }, fails_with<c10::ValueError>("must divide the channels"));
  EXPECT_THAT([&] { geglu({}); }, fails_with<c10::TypeError>("x is undefined"));
}

TEST_P(Kernels, KeepGradients) {
  const c10::AutoGradMode grad(true);
  const Tensor gate = noise({4}).requires_grad_();
  const Tensor update = noise({4});
  for (int call = 0; call < 4; ++call) gated_residual_(noise({4}), update, gate).sum().backward();
  EXPECT_TRUE(gate.grad().allclose(update * 4));
}

INSTANTIATE_TEST_SUITE_P(Library, Kernels, ::testing::Values("cpu", "cuda"));

}  // namespace
}  // namespace respool::testing
