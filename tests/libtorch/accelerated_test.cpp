#include <respool/accelerated.h>
#include <respool/kernels.h>

#include <thread>

#include "support.h"

namespace respool::testing {
namespace {

using ::testing::HasSubstr;

class Replay : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    if (!IsSkipped()) weight = noise({16, 16});
  }

  Tensors layers(const Tensors& in) const {
    at::Tensor x = in[0];
    for (int64_t i = 0; i < depth; ++i) x = (kernels::rms_norm(x).matmul(weight) * 0.5 + x).relu();
    return {x, {}};
  }

  Accelerated::Guards guards() const {
    return {[this] { return Tensors{weight}; }, [this] { return std::vector{depth}; }};
  }

  // Returns how many of the calls replayed.
  static int64_t compare(const Accelerated& fast, const Accelerated::Function& plain, const at::Tensor& like,
                         int calls = 5) {
    const int64_t before = fast.explain().replayed_calls;
    for (int call = 0; call < calls; ++call) {
      const at::Tensor x = at::rand_like(like) * like;
      const Tensors ours = fast({x});
      const Tensors theirs = plain({x});
      EXPECT_EQ(ours.size(), theirs.size());
      EXPECT_TRUE(same(ours[0], theirs[0]));
      EXPECT_EQ(ours.back().defined(), theirs.back().defined());
    }
    return fast.explain().replayed_calls - before;
  }

  at::Tensor weight;
  int64_t depth = 4;
  Accelerated::Function model = [this](const Tensors& in) { return layers(in); };
};

TEST_P(Replay, FusesAndFollowsShapesWeightsAndKeys) {
  const Accelerated fast(model, guards());
  EXPECT_EQ(compare(fast, model, noise({4, 16})), 2);
  const Accelerated::Explanation told = fast.explain();
  EXPECT_GT(told.fused_kernels, 0);
  EXPECT_LT(told.steps, told.ops);
  EXPECT_EQ(told.uses_graph, device().is_cuda());
  EXPECT_EQ(told.reason, "");

  weight.mul_(2);
  EXPECT_EQ(compare(fast, model, noise({4, 16})), 5);
  const at::Tensor old = std::exchange(weight, noise({16, 16}));
  EXPECT_EQ(compare(fast, model, noise({4, 16})), 2);
  weight = weight.t();
  EXPECT_EQ(compare(fast, model, noise({4, 16})), 2);
  depth = 2;
  EXPECT_EQ(compare(fast, model, noise({4, 16})), 2);
  EXPECT_EQ(compare(fast, model, noise({3, 16})), 2);
  const c10::InferenceMode inference;
  EXPECT_EQ(compare(fast, model, noise({3, 16})), 2);
}

TEST_P(Replay, RunsEagerWithAReason) {
  const auto expect_eager = [&](const Accelerated& fast, const char* reason) {
    EXPECT_EQ(compare(fast, model, noise({4, 16})), 0);
    EXPECT_THAT(fast.explain().reason, HasSubstr(reason));
  };
  expect_eager(Accelerated(model), "neither an argument nor in its guards' state");
  int64_t count = 0;
  expect_eager(Accelerated([&](const Tensors& in) { return ++count, layers(in); },
                           {guards().state, [&] { return std::vector{count}; }}),
               "changes its guards");
  const c10::AutoGradMode grad(true);
  weight.requires_grad_();
  expect_eager(Accelerated(model, guards()), "gradients are on");
}

TEST_P(Replay, RunsEagerIfATensorIsFilledByNoOp) {
  const auto masked = [](const Tensors& in) {
    const at::Tensor mask = at::tensor(std::vector<float>{1, 1, 1, 1}).to(in[0].device());
    return Tensors{at::where(mask != 0, in[0], 0) + 1};
  };
  const Accelerated fast(masked);
  EXPECT_EQ(compare(fast, masked, noise({4})), 0);
  EXPECT_THAT(fast.explain().reason, HasSubstr("reaches a tensor's memory"));
}

TEST_P(Replay, RunsEagerIfItReachesMemoryOutsideAnOp) {
  if (!device().is_cpu()) GTEST_SKIP() << "only the host's memory can be read";
  const std::vector<std::function<float(const at::Tensor&)>> reads = {
      [](const at::Tensor& x) { return *x.const_data_ptr<float>(); },
      [](const at::Tensor& x) { return x.accessor<float, 1>()[0]; },
      [](const at::Tensor& x) { return *static_cast<const float*>(x.storage().data()); },
      [](const at::Tensor& x) { return *x.sum().data_ptr<float>(); },
      [](const at::Tensor& x) {
        return *x.view({2, 2}).t().data_ptr<float>();
      },
      [](const at::Tensor& x) { return *x.chunk(2)[1].data_ptr<float>(); },
      [&](const at::Tensor&) { return ++*weight.mutable_data_ptr<float>(); },
  };
  for (const auto& read : reads) {
    const auto branch = [&](const Tensors& in) { return Tensors{in[0] * (read(in[0]) > 1e6 ? 2 : 3) + 1}; };
    const Accelerated fast(branch, guards());
    EXPECT_EQ(compare(fast, branch, noise({4})), 0);
    EXPECT_THAT(fast.explain().reason, HasSubstr("reaches a tensor's memory"));
  }
  const c10::TensorImpl& impl = *weight.unsafeGetTensorImpl();
  EXPECT_EQ(typeid(impl), typeid(c10::TensorImpl));
}

TEST_P(Replay, TakesNoViewForAnAccessToMemory) {
  const auto views = [](const Tensors& in) {
    const at::Tensor viewed = (in[0].t() * 2).permute({1, 0}).transpose(0, 1).unsqueeze(0).expand({2, -1, -1});
    return Tensors{viewed.slice(1, 1).select(0, 0) + in[0].view({-1}).sum()};
  };
  const Accelerated fast(views);
  EXPECT_GT(compare(fast, views, noise({4, 3})), 0) << fast.explain().reason;
}

TEST_P(Replay, TakesEachBranchOfAHostRead) {
  const auto branch = [](const Tensors& in) {
    return Tensors{(in[0].sum() > 0).item<bool>() ? in[0] * 2 + 1 : in[0] * 3 - 1};
  };
  const Accelerated fast(branch);
  const at::Tensor ones = at::ones({8}, device());
  EXPECT_EQ(compare(fast, branch, ones), 2);
  EXPECT_EQ(compare(fast, branch, -ones), 2);
  EXPECT_EQ(compare(fast, branch, ones), 5);
}

TEST_P(Replay, WritesAndDrawsOnceACall) {
  const auto step = [](const Tensors& in) { return Tensors{in[0].add_(at::rand_like(in[0]) * 2) + 1}; };
  const auto run = [&](const auto& function, const at::Tensor& total) {
    at::manual_seed(1);
    for (int call = 0; call < 6; ++call) function(Tensors{total});
    return total + noise({8});
  };
  const Accelerated fast(step);
  const at::Tensor total = at::zeros({8}, device());
  EXPECT_TRUE(same(run(fast, total), run(step, at::zeros({8}, device()))));
  EXPECT_EQ(fast.explain().replayed_calls, 3);
  const int64_t version = total._version();
  fast({total});
  EXPECT_GT(total._version(), version);
}

TEST_P(Replay, PassesErrorsOnAndRecovers) {
  const Accelerated fast(model, guards());
  EXPECT_THAT([&] { fast({noise({4, 15})}); }, fails_with<c10::Error>("shapes cannot be multiplied"));
  EXPECT_EQ(compare(fast, model, noise({4, 16})), 2);
  EXPECT_THAT([] { Accelerated({}, {}); }, fails_with<c10::ValueError>("needs a function"));
}

TEST_P(Replay, NestsAndServesThreads) {
  const Accelerated inner(model, guards());
  const Accelerated outer([&](const Tensors& in) { return inner(in); }, guards());
  const at::Tensor like = noise({4, 16});
  EXPECT_EQ(compare(outer, model, like), 2);
  {
    std::vector<std::jthread> threads(3);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        const c10::NoGradGuard no_grad;
        compare(outer, model, like, 20);
      });
    }
  }
  EXPECT_GT(outer.explain().replayed_calls, 2);
}

INSTANTIATE_TEST_SUITE_P(Library, Replay, ::testing::Values("cpu", "cuda"));

}  // namespace
}  // namespace respool::testing
