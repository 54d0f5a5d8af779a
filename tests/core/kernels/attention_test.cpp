#include "kernels/attention.h"

#include <gmock/gmock.h>

#include "cuda/kernel_cache.h"
#include "cuda/nvrtc.h"
#include "kernels/cuda/codegen.h"

namespace respool::testing {
namespace {

AttentionOperands attention_of(DType dtype, int64_t queries, int64_t keys, int64_t depth) {
  const auto heads = [&](BufferId buffer, const Dims& sizes) {
    return View{buffer, dtype, 0, 2, 0, sizes, contiguous_strides(sizes)};
  };
  return {heads(0, {2, 8, queries, depth}), heads(1, {2, 2, keys, depth}), heads(2, {2, 2, keys, depth}),
          heads(3, {2, 8, queries, keys}), heads(4, {2, 8, queries, depth})};
}

TEST(Attention, OnlySmallAndAlignedOperandsHaveKernels) {
  EXPECT_FALSE(attention_kernels(attention_of(DType::BF16, 197, 197, 64)).empty());
  EXPECT_TRUE(attention_kernels(attention_of(DType::BF16, 4096, 4096, 64)).empty());
  EXPECT_TRUE(attention_kernels(attention_of(DType::BF16, 16, 16, 256)).empty());
  EXPECT_TRUE(attention_kernels(attention_of(DType::BF16, 16, 16, 12)).empty());
  AttentionOperands misaligned = attention_of(DType::BF16, 16, 16, 64);
  misaligned.value.offset = 4;
  EXPECT_TRUE(attention_kernels(misaligned).empty());
}

TEST(Attention, CompilesForEveryArchitecture) {
  try {
    cuda::compiler_version();
  } catch (const cuda::Error& error) {
    GTEST_SKIP() << "no NVRTC on the library path: " << error.what();
  }
  AttentionOperands causal = attention_of(DType::BF16, 197, 197, 40);
  causal.mask.reset();
  causal.is_causal = true;
  std::vector<std::string> sources;
  for (const AttentionOperands& operands : {causal, attention_of(DType::F16, 1, 300, 128)})
    sources.push_back(generate_cuda(attention_kernels(operands).back(), std::vector<Buffer>(5)).source);
  for (const int architecture : {80, 89, 90, 120}) {
    EXPECT_THAT(cuda::build_cubins(sources, architecture, DiskCache("")),
                ::testing::Each(::testing::StartsWith("\177ELF")));
  }
}

}  // namespace
}  // namespace respool::testing
