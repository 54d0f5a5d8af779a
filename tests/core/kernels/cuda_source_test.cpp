#include "kernels/cuda/codegen.h"

#include <gmock/gmock.h>

#include <set>

#include "core/support/host_gpu.h"
#include "core/support/tapes.h"
#include "cuda/kernel_cache.h"
#include "cuda/nvrtc.h"
#include "kernels/cuda/copy.h"
#include "kernels/cuda/layout.h"

namespace respool::testing {
namespace {

using ::testing::HasSubstr;

std::vector<BufferId> differences_on_host(Tape tape, const Step& step, const HostGpu& gpu, size_t kernel,
                                          bool backwards) {
  for (Buffer& buffer : tape.buffers) buffer.kind = Buffer::Kind::Input;  // filled, and compared
  for (BufferId local : step.kernel->locals) tape.buffers[local].kind = Buffer::Kind::Temporary;
  Memory expected(tape);
  Memory actual(tape);
  expected.run(tape, step);
  gpu.run(kernel, actual.addresses, backwards);
  return differences(tape, expected, actual);
}

// Runs each fused kernel of the tapes on the host's GPU and on the CPU. Returns their sources.
std::string expect_same_on_host(std::vector<TapeMaker> makers, Extents extents = Extents::Fixed) {
  std::vector<std::pair<const Tape*, Step>> cases;
  std::vector<CudaKernel> kernels;
  std::string sources;
  for (TapeMaker& maker : makers) {
    for (const Step& step : maker.fused()) {
      if (!step.kernel) continue;
      cases.emplace_back(&maker.tape, step);
      sources += kernels.emplace_back(generate_cuda(*step.kernel, maker.tape.buffers, extents)).source;
    }
  }
  const HostGpu gpu(kernels);
  for (size_t i = 0; i < cases.size() * 2; ++i) {
    EXPECT_THAT(differences_on_host(*cases[i / 2].first, cases[i / 2].second, gpu, i / 2, i % 2 != 0),
                ::testing::IsEmpty())
        << kernels[i / 2].source;
    if (::testing::Test::HasFailure()) break;
  }
  return sources;
}

TEST(CudaSource, RandomTapesGiveTheCpusBitsWhenRunOnTheHost) {
  std::vector<TapeMaker> makers;
  for (unsigned seed = 0; seed < 24; ++seed) {
    const int64_t rows = std::array<int64_t, 6>{3, 12, 37, 260, 2048, 4100}[seed % 6];
    makers.push_back(random_tape(seed, Device::Kind::Cuda, rows, rows < 100));
    if (seed % 4 == 3) makers.back().tape.buffers[0].alignment = 4;
  }
  const std::string sources = expect_same_on_host(makers);
  EXPECT_THAT(sources, HasSubstr("Pack<float, 4>"));
  EXPECT_THAT(sources, HasSubstr("reducer1"));
}

TapeMaker norm_and_rotation(int64_t rows, const Reduction& reduction) {
  const int64_t length = reduction.length;
  TapeMaker maker(Device::Kind::Cuda);
  const View sum = maker.binary(Opcode::Add, maker.input({rows, length}), maker.input({rows, length}));
  const View x = maker.binary(Opcode::Mul, maker.normalize(sum, reduction), maker.input({length}));
  const View front = sliced(x, 1, 0, length / 2);
  maker.output(length % 8 != 0 ? x : maker.concatenate({maker.negate(sliced(x, 1, length / 2, length)), front}, 1));
  return maker;
}

TEST(CudaSource, VariableExtentsGiveTheSameBitsFromOneSourceForManySizes) {
  std::vector<TapeMaker> makers;
  for (unsigned seed = 0; seed < 8; ++seed)
    makers.push_back(random_tape(seed, Device::Kind::Cuda, 3 + seed * 37, seed < 3));
  std::set<std::string> sources;
  for (const int64_t rows : {21, 40, 77}) {
    TapeMaker maker = makers.emplace_back(norm_and_rotation(rows, cuda_layer_norm_order(96)));
    const Step step = maker.fused().at(0);
    sources.insert(generate_cuda(*step.kernel, maker.tape.buffers, Extents::Variable).source);
  }
  expect_same_on_host(makers, Extents::Variable);
  EXPECT_EQ(sources.size(), 1);
}

TEST(CudaSource, ReducersKeepTheirOrderWhenRunOnTheHost) {
  std::vector<TapeMaker> makers;
  const std::vector<std::pair<int64_t, int64_t>> shapes = {{5, 2},    {17, 13},  {17, 100}, {3, 128},  {16, 772},
                                                           {1, 2048}, {5, 1536}, {2, 8192}, {1, 9003}, {2, 12296}};
  for (const auto& [rows, length] : shapes) {
    for (const std::optional<Reduction>& reduction :
         {cuda_sum_order(rows, length, 4), cuda_sum_order(rows, length, 2), cuda_rms_norm_order(length),
          cuda_softmax_order(Reduction::Method::Max, length), std::optional(cuda_layer_norm_order(length)),
          std::optional(cuda_group_norm_order(length)), std::optional(cuda_max_order(length))}) {
      if (reduction) makers.push_back(norm_and_rotation(rows, *reduction));
    }
  }
  makers.push_back(norm_and_rotation(700, cuda_layer_norm_order(1536)));  // several trips a thread
  const std::string sources = expect_same_on_host(makers);
  EXPECT_THAT(sources, HasSubstr("for (unsigned first"));
  EXPECT_THAT(sources, HasSubstr("__syncwarp();\n  reducer"));
}

TEST(CudaSource, TheOrdersOfNewerTorchVersionsAreKeptWhenRunOnTheHost) {
  std::vector<TapeMaker> makers;
  for (const int64_t length : {8, 104, 504, 512, 776, 4104, 8192, 12296}) {
    for (const Reduction& reduction : {cuda_layer_norm_order(length, Reduction::Method::LerpMoments),
                                       cuda_group_norm_order(length, 4), cuda_group_norm_order(length, 8)}) {
      makers.push_back(norm_and_rotation(length < 1000 ? 9 : 2, reduction));
    }
  }
  EXPECT_THAT(expect_same_on_host(makers), ::testing::AllOf(HasSubstr("Reducer<LerpMoments, 776, 32, 4, 4,"),
                                                            HasSubstr("Reducer<GroupMoments, 504, 32, 1, 8,"),
                                                            HasSubstr("Reducer<GroupMoments, 512, 32, 16, 4,")));
}

TEST(CudaSource, TheOrdersOfNewerTorchVersionsGiveOtherBits) {
  const auto differ = [](const Reduction& old_order, const Reduction& new_order) {
    const TapeMaker older = norm_and_rotation(64, old_order);
    const TapeMaker newer = norm_and_rotation(64, new_order);
    Memory a(older.tape);
    Memory b(newer.tape);
    a.run_unfused(older);
    b.run_unfused(newer);
    return a.buffers != b.buffers;
  };
  EXPECT_TRUE(differ(cuda_layer_norm_order(776), cuda_layer_norm_order(776, Reduction::Method::LerpMoments)));
  EXPECT_TRUE(differ(cuda_group_norm_order(776), cuda_group_norm_order(776, 8)));
  EXPECT_FALSE(differ(cuda_group_norm_order(772), cuda_group_norm_order(772, 8)));
}

// The kernels are those for many rows. To save time, only their first blocks are run.
TEST(CudaSource, ManyShortRowsShareAWarpAndKeepTheirOrder) {
  constexpr int64_t kMany = 1 << 15;
  constexpr int64_t kFew = 32;
  std::vector<TapeMaker> makers;
  std::vector<CudaKernel> kernels;
  for (const auto& [reduction, team] : {std::pair(cuda_layer_norm_order(124), 16),
                                        {cuda_layer_norm_order(128), 16},
                                        {*cuda_sum_order(kMany, 64, 4), 8},
                                        {*cuda_rms_norm_order(64), 8},
                                        {cuda_layer_norm_order(124, Reduction::Method::LerpMoments), 16},
                                        {cuda_group_norm_order(120, 8), 16},
                                        {cuda_group_norm_order(45), 8}}) {
    const TapeMaker many = norm_and_rotation(kMany, reduction);
    CudaKernel& kernel = kernels.emplace_back(generate_cuda(*many.fused().at(0).kernel, many.tape.buffers));
    ASSERT_EQ(kernel.blocks * kernel.threads, kMany * team);
    kernel.blocks /= kMany / kFew;
    makers.push_back(norm_and_rotation(kFew, reduction));
  }
  const HostGpu gpu(kernels);
  for (size_t i = 0; i < makers.size(); ++i) {
    EXPECT_THAT(differences_on_host(makers[i].tape, makers[i].fused().at(0), gpu, i, i % 2 != 0), ::testing::IsEmpty())
        << i;
  }
}

// Whether the weight of a norm of 16-bit values is loaded before the reduction.
bool loads_weight_early(int64_t rows, const Reduction& reduction, int more_inputs = 0) {
  TapeMaker maker(Device::Kind::Cuda);
  View x = maker.normalize(maker.input({rows, reduction.length}), reduction);
  for (int i = 0; i <= more_inputs; ++i) x = maker.binary(Opcode::Mul, x, maker.input({reduction.length}));
  maker.output(x);
  Kernel kernel = *maker.fused().at(0).kernel;
  kernel.for_each_access([](Access& access) { access.dtype = DType::BF16; });
  return arrange_for_cuda(kernel, maker.tape.buffers).loads_early;
}

TEST(CudaSource, LoadsEarlyForFewRowsAndWhileOneWarpSumsALongOne) {
  constexpr int64_t kMany = 1 << 15;
  EXPECT_TRUE(loads_weight_early(16, cuda_layer_norm_order(1536)));
  EXPECT_TRUE(loads_weight_early(kMany, *cuda_sum_order(kMany, 3072, 4)));
  EXPECT_TRUE(loads_weight_early(kMany, *cuda_sum_order(kMany, 4096, 4), 1));
  EXPECT_FALSE(loads_weight_early(kMany, *cuda_sum_order(kMany, 4096, 4), 2));
  EXPECT_FALSE(loads_weight_early(kMany, *cuda_sum_order(kMany, 1536, 4)));
  EXPECT_FALSE(loads_weight_early(kMany, *cuda_sum_order(kMany, 5120, 4)));
  EXPECT_FALSE(loads_weight_early(kMany, cuda_layer_norm_order(4096)));
}

TEST(CudaSource, AShortDimensionThatMovesOutwardsKeepsWideLoads) {
  TapeMaker maker(Device::Kind::Cuda);
  const View moved = maker.empty({24, 9, 64});
  maker.copy(moved, transposed(maker.input({24, 64, 9}), 1, 2));
  maker.output(moved);
  EXPECT_THAT(expect_same_on_host({maker}),
              ::testing::AllOf(HasSubstr("Pack<float, 4>"), ::testing::Not(HasSubstr("Pack<float, 1>"))));
}

TapeMaker group_norm(int64_t rows, int64_t channels, int64_t positions, const Gpu& gpu = kHopper, int vector = 1) {
  TapeMaker maker(Device::Kind::Cuda);
  const int64_t length = channels * positions;
  const View normed = maker.normalize(maker.input({rows, length}), on(gpu, cuda_group_norm_order(length, vector)));
  maker.output(maker.binary(Opcode::Mul, reshaped(normed, {rows, channels, positions}), maker.input({channels, 1})));
  return maker;
}

TEST(CudaSource, AClusterKeepsTheOrderOfALongGroupNormAndReadsItOnce) {
  const std::string sources =
      expect_same_on_host({group_norm(2, 5, 4104), group_norm(1, 4, 2051), group_norm(1, 2, 8192)});
  EXPECT_THAT(sources, HasSubstr("*(const Pack<float, 4>*)(reducer0.kept()"));
  EXPECT_THAT(sources, HasSubstr("*(const Pack<float, 1>*)(reducer0.kept()"));
  EXPECT_THAT(sources, HasSubstr("_copy[0].at"));
  EXPECT_THAT(sources, ::testing::Not(HasSubstr("reducer0.add")));
}

TEST(CudaSource, AClusterKeepsTheOrderOfAGroupNormThatReadsVectors) {
  for (const int vector : {4, 8}) {
    const std::string sources = expect_same_on_host(
        {group_norm(2, 5, 4104, kHopper, vector), group_norm(1, 8, 1026, kHopper, vector),
         group_norm(1, 8, 1027, kHopper, vector), group_norm(1, 2, 8192, kGeForceBlackwell, vector)});
    EXPECT_THAT(sources, HasSubstr("ClusterReducer<float, 20520, " + std::to_string(vector)));
    EXPECT_THAT(sources, HasSubstr("*(const Pack<float, 2>*)(reducer0.kept()"));
    EXPECT_THAT(sources, HasSubstr("*(const Pack<float, 1>*)(reducer0.kept()"));
    EXPECT_THAT(sources, ::testing::Not(HasSubstr("reducer0.add")));
  }
}

CudaKernel first_kernel(const TapeMaker& maker) {
  return generate_cuda(maker.fused().at(0).kernel.value(), maker.tape.buffers);
}

TEST(CudaSource, AClusterIsSizedForItsGpusSharedMemory) {
  EXPECT_THAT(first_kernel(group_norm(256, 4, 4096)).source, HasSubstr("(2, 1, 1) __launch_bounds__(256, 5)"));
  EXPECT_THAT(first_kernel(group_norm(256, 4, 4096, kGeForceBlackwell)).source,
              HasSubstr("(4, 1, 1) __launch_bounds__(128, 5)"));
  EXPECT_THAT(first_kernel(group_norm(256, 4, 4096, kAda)).source, ::testing::Not(HasSubstr("__cluster_dims__")));

  constexpr int kBytesOfTables = 4 << 10;
  const CudaKernel longest = first_kernel(group_norm(1, 44, 4096, kGeForceBlackwell));
  EXPECT_THAT(longest.source, HasSubstr("(8, 1, 1) __launch_bounds__(256, 1)"));
  EXPECT_LE(longest.shared_bytes + kBytesOfTables, kGeForceBlackwell.shared_bytes);
}

TEST(CudaSource, KeepsWhatOnlyItsStagesUseOutOfMemory) {
  TapeMaker maker(Device::Kind::Cuda);
  const View a = maker.input({1024, 1536});
  const View b = maker.input({1024, 1536});
  const View result = maker.normalize(maker.binary(Opcode::Add, a, b), cuda_layer_norm_order(1536));
  maker.output(result);
  std::set<BufferId> touched;
  for (const auto& pointer : generate_cuda(*maker.fused().at(0).kernel, maker.tape.buffers).pointers) {
    touched.insert(pointer.buffer);
  }
  EXPECT_THAT(touched, ::testing::ElementsAre(a.buffer, b.buffer, result.buffer));
}

CudaKernel doubling(int64_t count, double factor, int32_t alignment = 16) {
  const std::vector<Buffer> buffers(2, {Buffer::Kind::Input, {}, count * 2, alignment});
  const auto view = [&](BufferId buffer) { return View{buffer, DType::BF16, 0, 2, 0, {count}, {1}}; };
  KernelBuilder k({count});
  k.store(view(1), k.apply(Opcode::Mul, k.cast(k.load(view(0)), DType::F32), k.constant(factor, DType::F32)));
  return generate_cuda(k.finish(), buffers);
}

TEST(CudaSource, UsesSixteenByteAccessesOnlyWhereTheyAreAligned) {
  EXPECT_THAT(doubling(1 << 20, 2).source, HasSubstr("Pack<unsigned, 4>"));
  EXPECT_THAT(doubling(1 << 20, 2, 2).source, ::testing::Not(HasSubstr("Pack<unsigned, ")));
}

TEST(CudaSource, WidensIndicesBeyondTwoToTheThirtyOne) {
  EXPECT_THAT(doubling(1 << 20, 2).source, HasSubstr("unsigned rest"));
  EXPECT_THAT(doubling(int64_t{1} << 32, 2).source, HasSubstr("unsigned long long rest"));
}

TEST(CudaSource, IsSharedByKernelsThatDifferOnlyInConstants) {
  EXPECT_EQ(doubling(64, 2).source, doubling(64, 3).source);
  EXPECT_NE(doubling(64, 2).constants, doubling(64, 3).constants);
}

Kernel every_opcode() {
  KernelBuilder k({64});
  BufferId next = 0;
  const auto view = [&](DType dtype) {
    return View{next++, dtype, 0, static_cast<int8_t>(size_of(dtype)), 0, {64}, {1}};
  };
  for (const DType dtype :
       {DType::F16, DType::BF16, DType::F32, DType::F64, DType::U8, DType::I8, DType::I16, DType::I32, DType::I64}) {
    const DType math = math_type(dtype);
    const int x = k.cast(k.load(view(dtype)), math);
    int value = k.integer(3, math);
    const Opcode last = math == DType::F32 ? Opcode::QuickReciprocal
                        : is_float(dtype)  ? Opcode::Erf
                                           : Opcode::ShiftRight;
    for (int code = static_cast<int>(Opcode::Add); code <= static_cast<int>(last); ++code) {
      const auto opcode = static_cast<Opcode>(code);
      const bool is_bitwise = opcode >= Opcode::And && opcode <= Opcode::ShiftRight;
      if (is_float(dtype) ? is_bitwise : opcode >= Opcode::Div && opcode <= Opcode::Sqrt) continue;
      const bool unary = (opcode >= Opcode::Neg && opcode <= Opcode::Sqrt) || opcode >= Opcode::Rsqrt ||
                         opcode == Opcode::Round || opcode == Opcode::Floor;
      const int result = k.apply(opcode, value, unary ? -1 : x, opcode == Opcode::Fma ? x : -1);
      value = k.type_of(result) == DType::Bool ? k.apply(Opcode::Select, result, value, x) : result;
    }
    k.store(view(dtype), value);
  }
  for (const Opcode code : {Opcode::And, Opcode::Or, Opcode::Xor})
    k.store(view(DType::Bool), k.apply(code, k.load(view(DType::Bool)), k.load(view(DType::Bool))));
  k.store(view(DType::E4M3), k.load(view(DType::E5M2)));
  k.store(view(DType::E5M2), k.load(view(DType::E4M3)));
  return k.finish();
}

TEST(CudaSource, EveryOpcodeAndReducerCompilesForEveryArchitecture) {
  try {
    cuda::compiler_version();
  } catch (const cuda::Error& error) {
    GTEST_SKIP() << "no NVRTC on the library path: " << error.what();
  }
  std::vector<std::string> sources = {generate_cuda(every_opcode(), std::vector<Buffer>(32)).source,
                                      std::string(cuda_copy_source())};
  for (const Reduction& reduction :
       {cuda_layer_norm_order(772), cuda_layer_norm_order(772, Reduction::Method::LerpMoments),
        cuda_group_norm_order(12296), *cuda_rms_norm_order(128), *cuda_sum_order(1, 2048, 4),
        *cuda_softmax_order(Reduction::Method::Max, 13)}) {
    const TapeMaker maker = norm_and_rotation(4, reduction);
    for (const Step& step : maker.fused()) {
      if (step.kernel && (step.kernel->reduction || !step.kernel->stages.empty()))
        sources.push_back(generate_cuda(*step.kernel, maker.tape.buffers).source);
    }
  }
  ASSERT_EQ(sources.size(), 8);
  TapeMaker large(Device::Kind::Cuda);
  large.output(large.negate(large.normalize(large.input({2048, 2048}), on(kHopper, cuda_layer_norm_order(2048)))));
  sources.push_back(generate_cuda(*large.fused().at(0).kernel, large.tape.buffers).source);
  ASSERT_THAT(sources.back(), HasSubstr("prefetch(p0"));
  for (const int architecture : {75, 80, 89, 90, 120}) {
    if (architecture == 90) {  // the planner makes none for a device without clusters
      for (const int vector : {1, 4}) sources.push_back(first_kernel(group_norm(2, 5, 4104, kHopper, vector)).source);
    }
    EXPECT_THAT(cuda::build_cubins(sources, architecture, DiskCache("")),
                ::testing::Each(::testing::StartsWith("\177ELF")));
  }
  constexpr int kNewerThanNvrtc = 990;
  EXPECT_THAT(cuda::build_cubins(sources, kNewerThanNvrtc, DiskCache("")),
              ::testing::Each(::testing::AllOf(HasSubstr(".entry respool_fused"), HasSubstr(".target sm_"))));
}

}  // namespace
}  // namespace respool::testing
