#include "kernels/cuda/prefetch.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "core/support/host_gpu.h"
#include "core/support/tapes.h"
#include "kernels/cuda/layout.h"

namespace respool::testing {
namespace {

// A weighted norm of a part of its first input.
struct PrefetchCase {
  int64_t rows = 2048;
  int64_t length = 2048;
  int64_t rows_before = 0;
  int64_t gap = 0;  // elements between rows
  bool has_residual = false;
  Gpu gpu = kHopper;

  TapeMaker make() const {
    TapeMaker maker(Device::Kind::Cuda);
    const View whole = maker.input({rows_before + rows, length + gap});
    const View x = sliced(sliced(whole, 0, rows_before, rows_before + rows), 1, 0, length);
    const Reduction order = on(gpu, *cuda_sum_order(rows, length, 4));
    View y = maker.binary(Opcode::Mul, maker.normalize(x, order), maker.input({length}));
    if (has_residual) y = maker.binary(Opcode::Add, y, maker.input({rows, length}));
    maker.output(y);
    return maker;
  }
};

int64_t rows_ahead(const TapeMaker& maker) {
  const std::optional<Prefetch> prefetch =
      arrange_for_cuda(maker.fused().at(0).kernel.value(), maker.tape.buffers).prefetch;
  return prefetch ? prefetch->rows_ahead : 0;
}

TEST(CudaPrefetch, IsForTheLongDenseRowsOfOneLargeInput) {
  EXPECT_EQ(rows_ahead(PrefetchCase{}.make()), 256);
  EXPECT_EQ(rows_ahead(PrefetchCase{.length = 8192}.make()), 64);
  EXPECT_EQ(rows_ahead(PrefetchCase{.rows = 2047}.make()), 0);
  EXPECT_EQ(rows_ahead(PrefetchCase{.rows = 8192, .length = 1536}.make()), 0);
  EXPECT_EQ(rows_ahead(PrefetchCase{.length = 8196}.make()), 0);
  EXPECT_EQ(rows_ahead(PrefetchCase{.gap = 4}.make()), 0);
  EXPECT_EQ(rows_ahead(PrefetchCase{.has_residual = true}.make()), 0);
}

TEST(CudaPrefetch, AGpuWithoutItGetsSmallerTeams) {
  const auto layout_on = [](const Gpu& gpu) {
    const TapeMaker maker = PrefetchCase{.length = 4096, .gpu = gpu}.make();
    return arrange_for_cuda(maker.fused().at(0).kernel.value(), maker.tape.buffers);
  };
  EXPECT_FALSE(layout_on(kAda).prefetch);
  EXPECT_EQ(layout_on(kAda).team, 128);
  EXPECT_EQ(layout_on(kHopper).team, 256);
  EXPECT_EQ(layout_on(kGeForceBlackwell).team, 256);
}

TEST(CudaPrefetch, NeedsRowsThatStartAtMultiplesOfSixteenBytes) {
  const auto prefetches = [](int64_t length, int64_t offset, int32_t alignment) {
    TapeMaker maker(Device::Kind::Cuda);
    const View x =
        reshaped(sliced(maker.input({offset + 2048 * length}), 0, offset, offset + 2048 * length), {2048, length});
    maker.tape.buffers[x.buffer].alignment = alignment;
    maker.output(maker.negate(maker.normalize(x, on(kHopper, cuda_layer_norm_order(length)))));
    return rows_ahead(maker) > 0;
  };
  EXPECT_TRUE(prefetches(2052, 4, 16));
  EXPECT_FALSE(prefetches(2050, 4, 16));
  EXPECT_FALSE(prefetches(2052, 2, 16));
  EXPECT_FALSE(prefetches(2052, 4, 8));
}

TEST(CudaPrefetch, AsksForEachRowOnceAndForNothingElse) {
  const PrefetchCase shape{.rows = 1030, .length = 4096, .rows_before = 3};
  const TapeMaker maker = shape.make();
  const Step step = maker.fused().at(0);
  const HostGpu gpu({generate_cuda(*step.kernel, maker.tape.buffers)});
  Memory expected(maker.tape);
  Memory actual(maker.tape);
  expected.run(maker.tape, step);
  gpu.run(0, actual.addresses, false);
  EXPECT_THAT(differences(maker.tape, expected, actual), ::testing::IsEmpty());

  std::vector<std::span<const char>> ranges = gpu.prefetched();
  std::ranges::sort(ranges, {}, [](std::span<const char> range) { return range.data(); });
  ASSERT_EQ(ranges.size(), shape.rows);
  const int64_t row_bytes = shape.length * size_of(DType::F32);
  for (int64_t row = 0; row < shape.rows; ++row) {
    ASSERT_EQ(ranges[row].data() - actual.addresses[0], (shape.rows_before + row) * row_bytes);
    ASSERT_EQ(ranges[row].size(), row_bytes);
  }
}

}  // namespace
}  // namespace respool::testing
