#include "host_gpu.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <fstream>

#include "cuda/kernel_cache.h"
#include "kernels/cuda_math.h"
#include "kernels/cuda_reducer.h"

namespace respool::testing {
namespace {

constexpr const char* kRuntime = R"(#include <math.h>
#include <string.h>
#include <ucontext.h>
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(n)
template <typename T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
static struct { unsigned x; } blockIdx, threadIdx;
static void wait_for_earlier_kernels() {}
static float __fadd_rn(float a, float b) { return a + b; }
static float __fsub_rn(float a, float b) { return a - b; }
static float __fmul_rn(float a, float b) { return a * b; }
static float __fdiv_rn(float a, float b) { return a / b; }
static float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
template <typename T> T as(void* p) { T value; memcpy(&value, p, sizeof(T)); return value; }
static float __uint_as_float(unsigned bits) { return as<float>(&bits); }
template <typename... A> void call(void (*f)(A...), long* p) {
  struct InOrder { InOrder(void (*f)(A...), A... a) { f(a...); } };
  InOrder{f, as<A>(p++)...};
}

static struct Thread { ucontext_t context; bool done; unsigned passed[2]; float offered; char stack[1 << 16]; } threads[512];
static ucontext_t scheduler;
static unsigned block_size, progress;
static void (*body)(long*);
static long* parameters;
static void meet(int kind, unsigned first, unsigned count) {
  Thread& self = threads[threadIdx.x];
  ++self.passed[kind], ++progress;
  for (unsigned t = first; t < first + count; ++t) {
    while (threads[t].passed[kind] < self.passed[kind]) swapcontext(&self.context, &scheduler);
  }
}
static void __syncthreads() { meet(0, 0, block_size); }
static void __syncwarp() { meet(1, threadIdx.x / 32 * 32, 32); }
static float __shfl_sync(unsigned, float x, int lane) {
  threads[threadIdx.x].offered = x;
  __syncwarp();
  x = threads[threadIdx.x / 32 * 32 + lane].offered;
  __syncwarp();
  return x;
}
static float __shfl_xor_sync(unsigned mask, float x, int bits) { return __shfl_sync(mask, x, threadIdx.x % 32 ^ bits); }
static void start() { body(parameters), threads[threadIdx.x].done = true, ++progress; }
static void launch(void (*f)(long*), long* p, unsigned blocks, unsigned size, bool waits, bool backwards) {
  body = f, parameters = p, block_size = size;
  for (unsigned b = 0; b < blocks; ++b) {
    blockIdx.x = backwards ? blocks - 1 - b : b;
    for (threadIdx.x = 0; threadIdx.x < size; ++threadIdx.x) {
      if (!waits) { f(p); continue; }
      Thread& thread = threads[threadIdx.x];
      thread.done = thread.passed[0] = thread.passed[1] = 0;
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack, 0, sizeof(thread.stack)};
      thread.context.uc_link = &scheduler;
      makecontext(&thread.context, start, 0);
    }
    for (bool running = waits; running;) {
      running = progress = 0;
      for (unsigned i = 0; i < size; ++i) {
        Thread& thread = threads[threadIdx.x = backwards ? size - 1 - i : i];
        if (!thread.done) running = true, swapcontext(&scheduler, &thread.context);
      }
      if (running && !progress) __builtin_trap();  // some threads wait for one that never comes
    }
  }
}
)";

std::string host_source(const CudaKernel& kernel, size_t index) {
  const size_t start = kernel.source.find("extern \"C\"");
  return fmt::format(
      "#define {0} kernel{1}\n{2}#undef {0}\nextern \"C\" void run{1}(long* p, bool backwards) {{\n"
      "  launch([](long* p) {{ call(kernel{1}, p); }}, p, {3}, {4}, {5}, backwards);\n}}\n",
      cuda::kEntryPoint, index, kernel.source.substr(start), kernel.blocks, kernel.threads,
      start > cuda_prelude().size());
}

}  // namespace

HostGpu::HostGpu(std::vector<CudaKernel> kernels) : kernels_(std::move(kernels)) {
  std::string source = kRuntime + std::string(cuda_reducer_prelude());
  for (size_t i = 0; i < kernels_.size(); ++i) source += host_source(kernels_[i], i);
  std::ofstream(folder_.path / "kernels.cpp") << source;
  const std::string command = fmt::format(
      "cd '{}' && c++ -std=c++17 -w -shared -fPIC -ffp-contract=off -fsanitize=alignment "
      "-fsanitize-undefined-trap-on-error kernels.cpp -o k.so",
      folder_.path.string());
  if (std::system(command.c_str()) != 0) throw std::runtime_error("failed: " + command);  // NOLINT(cert-env33-c)
  library_.reset(dlopen((folder_.path / "k.so").c_str(), RTLD_NOW), dlclose);
}

void HostGpu::run(size_t kernel, std::span<char* const> addresses, bool backwards) const {
  std::vector<uint64_t> parameters;
  for (const CudaKernel::Pointer& pointer : kernels_[kernel].pointers) {
    parameters.push_back(reinterpret_cast<uint64_t>(addresses[pointer.buffer] + pointer.byte_offset));
  }
  parameters.insert(parameters.end(), kernels_[kernel].constants.begin(), kernels_[kernel].constants.end());
  void* entry = dlsym(library_.get(), fmt::format("run{}", kernel).c_str());
  reinterpret_cast<void (*)(uint64_t*, bool)>(entry)(parameters.data(), backwards);
}

}  // namespace respool::testing
