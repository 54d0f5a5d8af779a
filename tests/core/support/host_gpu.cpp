#include "core/support/host_gpu.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <fstream>

#include "cuda/kernel_cache.h"
#include "kernels/cuda/cluster.h"
#include "kernels/cuda/math.h"
#include "kernels/cuda/reducer.h"

namespace respool::testing {
namespace {

constexpr const char* kRuntime = R"(#include <math.h>
#include <string.h>
#include <ucontext.h>
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __cluster_dims__(x, y, z)
template <typename T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
static struct { unsigned x; } blockIdx, threadIdx;
static void wait_for_earlier_kernels() {}
static void let_next_kernel_start() {}
static float __fadd_rn(float a, float b) { return a + b; }
static float __fsub_rn(float a, float b) { return a - b; }
static float __fmul_rn(float a, float b) { return a * b; }
static float __fdiv_rn(float a, float b) { return a / b; }
static float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
template <typename T> T as(void* p) { T value; memcpy(&value, p, sizeof(T)); return value; }
static float __uint_as_float(unsigned bits) { return as<float>(&bits); }
static unsigned __float_as_uint(float x) { return as<unsigned>(&x); }
static unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
template <typename... A> void call(void (*f)(A...), long* p) {
  struct InOrder { InOrder(void (*f)(A...), A... a) { f(a...); } };
  InOrder{f, as<A>(p++)...};
}

// The threads of one cluster run at a time. `me` numbers them.
struct Copy { void* to; const void* from; };
static struct Thread {
  ucontext_t context; bool done; unsigned passed[3]; float offered; int copying; Copy copies[64]; char stack[1 << 16];
} threads[4096];
alignas(16) static char shared[8][99 << 10];
static ucontext_t scheduler;
static unsigned me, block_size, cluster_size, progress;
static void (*body)(long*);
static long* parameters;
static void meet(int kind, unsigned count) {
  Thread& self = threads[me];
  ++self.passed[kind], ++progress;
  for (unsigned first = me / count * count, t = first; t < first + count; ++t) {
    while (threads[t].passed[kind] < self.passed[kind]) swapcontext(&self.context, &scheduler);
  }
}
static void __syncthreads() { meet(0, block_size); }
static void __syncwarp() { meet(1, 32); }
static void sync_cluster() { meet(2, block_size * cluster_size); }
static void announce_block() {}
static void wait_for_announced_blocks() { sync_cluster(); }
static struct Range { const void* from; long bytes; } ranges[1 << 16];
static long range_count;
static void prefetch(const void* from, unsigned bytes) {
  if ((long)from % 16 || bytes % 16 || range_count == 1 << 16) __builtin_trap();
  ranges[range_count++] = {from, bytes};
}
extern "C" long prefetched(long index, const void** from) {
  return index < range_count ? (*from = ranges[index].from, ranges[index].bytes) : 0;
}
static void* shared_memory() { return shared[me / block_size]; }
template <typename T> T& in_block(T* p, unsigned rank) { return *(T*)(shared[rank] + ((char*)p - (char*)shared_memory())); }
struct Mailbox {
  long missing;
  void open() { missing = 0; }
  void expect(unsigned bytes) { missing += bytes; }
  void send(Pack<float, 2> value, Pack<float, 2>* to, unsigned rank) {
    in_block(to, rank) = value, in_block(&missing, rank) -= sizeof(value), ++progress;
  }
  void wait() { while (missing) swapcontext(&threads[me].context, &scheduler); }
};
// A copy lands as late as it may.
static void start_copy(void* to, const void* from) { threads[me].copies[threads[me].copying++] = {to, from}; }
static void wait_for_copies() {
  for (Copy* c = threads[me].copies; c < threads[me].copies + threads[me].copying; ++c) {
    *(Pack<float, 4>*)c->to = *(const Pack<float, 4>*)c->from;
  }
}
static float __shfl_sync(unsigned, float x, int lane, int width = 32) {
  threads[me].offered = x;
  __syncwarp();
  x = threads[me / width * width + lane].offered;
  __syncwarp();
  return x;
}
static float __shfl_xor_sync(unsigned mask, float x, int bits) { return __shfl_sync(mask, x, me % 32 ^ bits); }
static void start() { body(parameters), threads[me].done = true, ++progress; }
static void launch(void (*f)(long*), long* p, unsigned blocks, unsigned size, unsigned cluster, unsigned shared_bytes,
                   bool waits, bool backwards) {
  body = f, parameters = p, block_size = size, cluster_size = cluster, range_count = 0;
  const unsigned count = size * cluster;
  for (unsigned b = 0; b < blocks; b += cluster) {
    const auto become = [&](unsigned i) -> Thread& {
      blockIdx.x = (backwards ? blocks - cluster - b : b) + i / size, threadIdx.x = i % size;
      return threads[me = i];
    };
    if (shared_bytes) memset(shared, -1, sizeof(shared));
    for (unsigned i = 0; i < count; ++i) {
      Thread& thread = become(i);
      if (!waits) { f(p); continue; }
      thread.done = thread.passed[0] = thread.passed[1] = thread.passed[2] = thread.copying = 0;
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack, 0, sizeof(thread.stack)};
      thread.context.uc_link = &scheduler;
      makecontext(&thread.context, start, 0);
    }
    for (bool running = waits; running;) {
      running = progress = 0;
      for (unsigned i = 0; i < count; ++i) {
        Thread& thread = become(backwards ? count - 1 - i : i);
        if (!thread.done) running = true, swapcontext(&scheduler, &thread.context);
      }
      if (running && !progress) __builtin_trap();  // some threads wait for one that never comes
    }
    for (unsigned i = shared_bytes; i > 0 && i < sizeof(shared[0]); ++i) if (shared[0][i] != -1) __builtin_trap();
  }
}
)";

std::string host_source(const CudaKernel& kernel, size_t index) {
  const size_t start = kernel.source.find("extern \"C\"");
  const size_t cluster = kernel.source.find("__cluster_dims__(", start);
  return fmt::format(
      "#define {0} kernel{1}\n{2}#undef {0}\nextern \"C\" void run{1}(long* p, bool backwards) {{\n"
      "  launch([](long* p) {{ call(kernel{1}, p); }}, p, {3}, {4}, {5}, {6}, {7}, backwards);\n}}\n",
      cuda::kEntryPoint, index, kernel.source.substr(start), kernel.blocks, kernel.threads,
      cluster == std::string::npos ? '1' : kernel.source[kernel.source.find('(', cluster) + 1], kernel.shared_bytes,
      start > cuda_prelude().size());
}

}  // namespace

HostGpu::HostGpu(std::vector<CudaKernel> kernels) : kernels_(std::move(kernels)) {
  std::string source = kRuntime + std::string(cuda_reducer_prelude()) + std::string(cuda_cluster_prelude());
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

std::vector<std::span<const char>> HostGpu::prefetched() const {
  const auto read = reinterpret_cast<int64_t (*)(int64_t, const char**)>(dlsym(library_.get(), "prefetched"));
  std::vector<std::span<const char>> ranges;
  const char* from = nullptr;
  while (const int64_t bytes = read(std::ssize(ranges), &from)) ranges.emplace_back(from, bytes);
  return ranges;
}

}  // namespace respool::testing
