#include "kernels/cuda_source.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <fstream>

#include "cuda/kernel_cache.h"
#include "cuda/nvrtc.h"
#include "kernels/cuda_math.h"
#include "scratch_folder.h"
#include "tapes.h"

namespace respool::testing {
namespace {

using ::testing::HasSubstr;

// Enough of CUDA to run a float32 kernel on the host, one thread after another. A misaligned access traps.
constexpr const char* kHostPrelude = R"(#include <cstring>
#define __global__
#define __launch_bounds__(n)
template <typename T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
static struct { unsigned x; } blockIdx, threadIdx;
static float __fadd_rn(float a, float b) { return a + b; }
static float __fsub_rn(float a, float b) { return a - b; }
template <typename T> T as(void* p) { T value; std::memcpy(&value, p, sizeof(T)); return value; }
template <typename... A, int... I> void call(void (*f)(A...), long* p) { int i = 0; struct C { C(void (*f)(A...), A... a) { f(a...); } }; C{f, as<A>(p + i++)...}; }
)";

std::string host_source(const CudaKernel& kernel, size_t index) {
  return fmt::format(
      "#define {0} kernel{1}\n{2}#undef {0}\nextern \"C\" void run{1}(long* p) {{\n"
      "  for (blockIdx.x = 0; blockIdx.x < {3}; ++blockIdx.x)\n"
      "    for (threadIdx.x = 0; threadIdx.x < {4}; ++threadIdx.x) call(kernel{1}, p);\n}}\n",
      cuda::kEntryPoint, index, kernel.source.substr(cuda_prelude().size()), kernel.blocks, kernel.threads);
}

TEST(CudaSource, IndexesLikeTheCpuKernelWhenRunOnTheHost) {
  struct Case {
    Tape tape;
    Step step;
    CudaKernel cuda;
  };
  std::vector<Case> cases;
  std::string source = kHostPrelude;
  for (unsigned seed = 0; seed < 24; ++seed) {
    const int64_t rows = std::array<int64_t, 6>{3, 260, 301, 2048, 4100, 8192}[seed % 6];
    TapeMaker maker = random_tape(seed, Device::Kind::Cuda, rows);
    if (seed % 4 == 3) maker.tape.buffers[0].alignment = 4;
    const std::vector<Step> steps = maker.fused();
    for (Buffer& buffer : maker.tape.buffers) buffer.kind = Buffer::Kind::Input;  // filled, and compared
    for (const Step& step : steps) {
      if (!step.kernel) continue;
      cases.push_back({maker.tape, step, generate_cuda(*step.kernel, maker.tape.buffers)});
      source += host_source(cases.back().cuda, cases.size() - 1);
    }
  }
  ASSERT_GT(cases.size(), 50);
  ASSERT_THAT(source, HasSubstr("Pack<float, 4>"));

  const ScratchFolder folder;
  std::ofstream(folder.path / "kernels.cpp") << source;
  const std::string command = fmt::format(
      "cd '{}' && c++ -std=c++17 -w -shared -fPIC -fsanitize=alignment -fsanitize-undefined-trap-on-error kernels.cpp "
      "-o k.so",
      folder.path.string());
  ASSERT_EQ(std::system(command.c_str()), 0);  // NOLINT(cert-env33-c)
  const std::shared_ptr<void> library(dlopen((folder.path / "k.so").c_str(), RTLD_NOW), dlclose);
  for (size_t i = 0; i < cases.size(); ++i) {
    const Case& test = cases[i];
    Memory expected(test.tape);
    Memory actual(test.tape);
    expected.run(test.tape, test.step);
    std::vector<uint64_t> parameters;
    for (const auto& pointer : test.cuda.pointers) {
      parameters.push_back(reinterpret_cast<uint64_t>(actual.addresses[pointer.buffer] + pointer.byte_offset));
    }
    parameters.insert(parameters.end(), test.cuda.constants.begin(), test.cuda.constants.end());
    reinterpret_cast<void (*)(uint64_t*)>(dlsym(library.get(), fmt::format("run{}", i).c_str()))(parameters.data());
    ASSERT_THAT(differences(test.tape, expected, actual), ::testing::IsEmpty()) << test.cuda.source;
  }
}

CudaKernel doubling(int64_t count, double factor, int32_t alignment = 16) {
  const std::vector<Buffer> buffers(2, {Buffer::Kind::Input, {}, count * 2, alignment});
  const auto view = [&](BufferId buffer) { return View{buffer, DType::BF16, 0, 2, 0, {count}, {1}}; };
  KernelBuilder k({count});
  k.store(view(1), k.apply(Opcode::Mul, k.cast(k.load(view(0)), DType::F32), k.constant(factor, DType::F32)));
  return generate_cuda(k.finish(), buffers);
}

TEST(CudaSource, UsesSixteenByteAccessesOnlyWhereTheyAreAligned) {
  EXPECT_THAT(doubling(1 << 20, 2).source, HasSubstr("Pack<unsigned short, 8>"));
  EXPECT_THAT(doubling(1 << 20, 2, 2).source, ::testing::Not(HasSubstr("Pack<unsigned short, 2>")));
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
  for (const DType dtype : {DType::F16, DType::BF16, DType::F32, DType::F64, DType::I32, DType::I64}) {
    const DType math = math_type(dtype);
    const int x = k.cast(k.load(view(dtype)), math);
    int value = k.integer(3, math);
    for (int code = static_cast<int>(Opcode::Add);
         code <= static_cast<int>(is_float(dtype) ? Opcode::Erf : Opcode::Mul); ++code) {
      const auto opcode = static_cast<Opcode>(code);
      const bool unary = (opcode >= Opcode::Neg && opcode <= Opcode::Sqrt) || opcode >= Opcode::Rsqrt;
      const bool logical = opcode == Opcode::And || opcode == Opcode::Or;
      const auto operand = [&](int node) { return logical ? k.cast(node, DType::Bool) : node; };
      const int result = k.apply(opcode, operand(value), unary ? -1 : operand(x), opcode == Opcode::Fma ? x : -1);
      value = k.type_of(result) == DType::Bool ? k.apply(Opcode::Select, result, value, x) : result;
    }
    k.store(view(dtype), value);
  }
  return k.finish();
}

TEST(CudaSource, EveryOpcodeCompilesForEveryArchitecture) {
  try {
    cuda::compiler_version();
  } catch (const cuda::Error& error) {
    GTEST_SKIP() << "no NVRTC on the library path: " << error.what();
  }
  const std::string source = generate_cuda(every_opcode(), std::vector<Buffer>(12)).source;
  for (const int architecture : {75, 80, 89, 90, 120}) {
    EXPECT_THAT(cuda::build_cubins({source}, architecture, cuda::DiskCache("")).at(0),
                ::testing::StartsWith("\177ELF"));
  }
}

}  // namespace
}  // namespace respool::testing
