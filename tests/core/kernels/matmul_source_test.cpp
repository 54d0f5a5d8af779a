#include <gmock/gmock.h>

#include "cuda/kernel_cache.h"
#include "cuda/nvrtc.h"
#include "kernels/builder.h"
#include "kernels/cuda/codegen.h"
#include "kernels/cuda/tiling.h"
#include "kernels/matmul.h"
#include "plan/matmul_fusion.h"

namespace respool::testing {
namespace {

constexpr std::array<cuda::Limits, 4> kGpus{
    {{80, 108, 163 << 10}, {89, 128, 99 << 10}, {90, 132, 227 << 10}, {120, 170, 99 << 10}}};

View view_of(BufferId buffer, DType dtype, const Dims& sizes) {
  return {buffer, dtype, 0, static_cast<int8_t>(size_of(dtype)), 0, sizes, contiguous_strides(sizes)};
}

// The buffers of a sibling start at `first`.
Kernel plain_matmul(int64_t rows, int64_t columns, int64_t depth, DType dtype = DType::BF16, BufferId first = 1) {
  return make_matmul(view_of(0, dtype, {rows, depth}), view_of(first, dtype, {columns, depth}),
                     view_of(first + 1, dtype, {columns}), view_of(first + 2, dtype, {rows, columns}));
}

// Blocks of a float16 scale and 32 bytes, as in GGUF's Q8_0.
Kernel unpacking_matmul(int64_t rows, int64_t columns, int64_t depth, BufferId first) {
  const Dims blocks{columns * depth / 32, 32};
  KernelBuilder k(blocks);
  const int scale = k.load({first + 3, DType::F16, 0, 2, 0, blocks, {17, 0}});
  const int value = k.load({first + 3, DType::I8, 0, 1, 2, blocks, {34, 1}});
  k.store(view_of(first, DType::BF16, blocks),
          k.apply(Opcode::Mul, k.cast(scale, DType::F32), k.cast(value, DType::F32)));
  return with_unpacking(plain_matmul(rows, columns, depth, DType::BF16, first), k.finish()).value();
}

Kernel gated(const Kernel& gate, const Kernel& up) {
  const Dims& sizes = gate.stages[0].sizes;
  KernelBuilder k(sizes);
  const auto result = [&](const Kernel& matmul) {
    return k.cast(k.load(view_of(matmul.writes()[0], DType::BF16, sizes)), DType::F32);
  };
  const int product = k.apply(Opcode::Mul, k.apply(Opcode::Tanh, result(gate)), result(up));
  k.store(view_of(20, DType::BF16, sizes),
          k.apply(Opcode::Select, k.load(view_of(21, DType::Bool, {sizes[0], 1})), product, k.constant(2, DType::F32)));
  return with_epilogue(std::array{&gate, &up}, k.finish(), {false, true}).value();
}

TEST(MatmulSource, EveryShapeHasATilingThatFits) {
  for (const cuda::Limits& gpu : kGpus) {
    for (const int64_t rows : {1, 7, 33, 128, 197, 320, 3137}) {
      for (const auto& [columns, depth] : {std::pair{1, 8}, {77, 200}, {2048, 8192}, {128256, 2048}}) {
        const Kernel kernel = plain_matmul(rows, columns, depth);
        EXPECT_EQ(tilings_for(kernel, gpu, true, 1).size(), gpu.architecture == 90);
        const Tiling tiling = tilings_for(kernel, gpu, false, 1).at(0);
        EXPECT_LE(tiling.shared_bytes, gpu.shared_bytes);
        EXPECT_LE(tiling.rows, rows);
      }
    }
  }
  EXPECT_THAT(tilings_for(plain_matmul(1, 64, 64), {75, 40, 64 << 10}, false, 1), ::testing::IsEmpty());
}

TEST(MatmulSource, BothFormsCompileForEveryArchitecture) {
  try {
    cuda::compiler_version();
  } catch (const cuda::Error& error) {
    GTEST_SKIP() << "no NVRTC on the library path: " << error.what();
  }
  std::vector<Kernel> kernels{
      plain_matmul(197, 77, 200, DType::F16), plain_matmul(1, 2048, 8192),
      with_sibling(plain_matmul(128, 768, 768), plain_matmul(128, 256, 768, DType::BF16, 5)).value(),
      gated(unpacking_matmul(1, 8192, 2048, 1), unpacking_matmul(1, 8192, 2048, 5))};
  kernels[1].matmul.part = 43;
  kernels[1].matmul.rounds_parts = true;
  for (const cuda::Limits& gpu : kGpus) {
    std::vector<std::string> sources;
    for (Kernel kernel : kernels) {
      for (const bool has_wgmma : {false, true}) {
        for (const Tiling& tiling : tilings_for(kernel, gpu, has_wgmma, 1)) {
          kernel.matmul.tiling = tiling;
          sources.push_back(generate_cuda(kernel, std::vector<Buffer>(32)).source);
        }
      }
    }
    EXPECT_EQ(sources.size(), kernels.size() * (gpu.architecture == 90 ? 2 : 1));
    EXPECT_THAT(cuda::build_cubins(sources, gpu.architecture, DiskCache("")),
                ::testing::Each(::testing::StartsWith("\177ELF")));
  }
}

}  // namespace
}  // namespace respool::testing
