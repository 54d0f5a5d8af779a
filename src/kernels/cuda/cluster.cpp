#include "kernels/cuda/cluster.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/cuda/math.h"

namespace respool {
namespace {

constexpr int kLargestCluster = 8;            // that every device with clusters can run
constexpr int64_t kMostKeptBytes = 88 << 10;  // a block; with its tables, that fits the 99 KiB of the smallest
constexpr int64_t kBestKeptBytes = 40 << 10;  // several blocks on a multiprocessor hide each other's waits
constexpr int64_t kBlocksThatFill = 512;      // a device
constexpr int64_t kResidentThreads = 1280;    // on a multiprocessor, which leaves 48 registers for each
constexpr int64_t kResidentBytes = 220 << 10;

constexpr std::string_view kClusterInstructions = R"(__device__ __forceinline__ void* shared_memory() {
  extern __shared__ Pack<float, 4> dynamic_shared[];
  return dynamic_shared;
}
// Copies of 16 bytes into shared memory, which need no registers while they are in flight.
__device__ __forceinline__ void start_copy(void* to, const void* from) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address), "l"(from) : "memory");
}
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
// Another block's shared memory may be touched only once that block is known to run.
__device__ __forceinline__ void announce_block() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ __forceinline__ void wait_for_announced_blocks() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
// Counts the bytes that other blocks send into this one's shared memory. Unlike sync_cluster it needs no fence that
// waits for the device's memory.
struct Mailbox {
  unsigned long long barrier;
  __device__ __forceinline__ unsigned address() const { return __cvta_generic_to_shared(&barrier); }
  __device__ __forceinline__ void open() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                 :: "r"(address()) : "memory");
  }
  __device__ __forceinline__ void expect(unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address()), "r"(bytes) : "memory");
  }
  // To the block of that rank, at the place that `to` has in this one.
  __device__ __forceinline__ void send(Pack<float, 2> value, void* to, unsigned rank) {
    asm volatile("{ .reg .b32 to, box; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 box, %1, %2;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%3, %4}, [box]; }"
                 :: "r"((unsigned)__cvta_generic_to_shared(to)), "r"(address()), "r"(rank), "f"(value.at[0]),
                    "f"(value.at[1]) : "memory");
  }
  __device__ __forceinline__ void wait() {
    asm volatile("{ .reg .pred full; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 full, [%0], 0;"
                 "@!full bra again; }" :: "r"(address()) : "memory");
  }
};
)";

// Welford's step divides by the count n. With 1/n as the sum of two floats, fma(x, high, x * low) is within 2^-22
// units in the last place of x/n, which is at least 1/2n of a unit from a tie. So it rounds as the division does,
// unless something underflows or is not finite. A column in which that may have happened is done again by dividing.
constexpr std::string_view kClusterSource = R"(template <typename T, int LENGTH, int BLOCKS, int THREADS>
struct ClusterReducer {
  using Order = Reducer<GroupMoments, LENGTH, 32, 16, 1, 1, 16, 512>;
  using Pair = Pack<float, 2>;
  static constexpr int kColumns = 512 / BLOCKS, kTrips = (LENGTH + 511) / 512, kLanes = 16 / sizeof(T);
  static constexpr int kTripsACopy = THREADS * kLanes / kColumns;
  struct Shared {
    Pack<T, kLanes> kept[kTrips * kColumns / kLanes];
    Pair groups[16], reciprocals[kTrips];
    Mailbox mailbox;
  };
  Shared& shared = *(Shared*)shared_memory();
  const unsigned rank = blockIdx.x % BLOCKS;
  State s = GroupMoments::empty();
  unsigned smallest = ~0u;  // of the steps that are not 0: twice its bits, less 1

  // Of the units of LANES elements in the whole row, this thread's first. Those after it are BLOCKS * THREADS apart.
  template <int LANES> __device__ __forceinline__ unsigned place() const {
    constexpr unsigned kUnits = kColumns / LANES;
    return (threadIdx.x / kUnits * BLOCKS + rank) * kUnits + threadIdx.x % kUnits;
  }
  __device__ __forceinline__ T* kept() const { return shared.kept[0].at; }

  __device__ __forceinline__ void start(const T* row) {
    if (threadIdx.x == 0) shared.mailbox.open();
    __syncwarp();
    if (threadIdx.x == 0) shared.mailbox.expect(sizeof(shared.groups));  // first, or racecheck cannot follow it
    announce_block();
    const unsigned first = place<kLanes>() * kLanes;
#pragma unroll
    for (int copy = 0; copy * kTripsACopy < kTrips; ++copy) {
      if ((copy + 1) * kTripsACopy * 512 <= LENGTH || first + copy * kTripsACopy * 512 < LENGTH) {
        start_copy(&shared.kept[threadIdx.x + copy * THREADS], row + first + copy * kTripsACopy * 512);
      }
    }
    for (int trip = threadIdx.x; trip < kTrips; trip += THREADS) {
      const float n = trip + 1, high = __fdiv_rn(1, n);
      shared.reciprocals[trip] = Pair{{high, __fmul_rn(__fmaf_rn(-n, high, 1), high)}};
    }
    wait_for_announced_blocks();
  }
  // Keeps the device's memory busy while the blocks that are resident compute.
  __device__ __forceinline__ void prefetch_share(const T* row) const {
    constexpr int kShare = LENGTH / kLanes / BLOCKS * kLanes;
    if (threadIdx.x == THREADS - 1) prefetch(row + rank * kShare, kShare * sizeof(T));
  }
  __device__ __forceinline__ void add(float x, int trip) {
    const Pair reciprocal = shared.reciprocals[trip];
    const float step = __fsub_rn(x, s.s0);
    s.s0 = __fadd_rn(s.s0, __fmaf_rn(step, reciprocal.at[0], __fmul_rn(step, reciprocal.at[1])));
    s.s1 = __fmaf_rn(step, __fsub_rn(x, s.s0), s.s1);
    smallest = min(smallest, __float_as_uint(step) * 2 - 1);
  }
  // Every thread of the cluster calls it, and gets the result.
  template <typename Widen> __device__ __forceinline__ State reduce(Widen widen) {
    const auto column = [&](int trip) { return widen(kept()[trip * kColumns + threadIdx.x]); };
    const unsigned number = rank * kColumns + threadIdx.x;
    wait_for_copies();
    __syncthreads();
    if (threadIdx.x < kColumns) {
#pragma unroll 16
      for (int trip = 0; trip < LENGTH / 512; ++trip) add(column(trip), trip);
      const int count = LENGTH / 512 + (number < LENGTH % 512);
      if (count > LENGTH / 512) add(column(LENGTH / 512), LENGTH / 512);
      constexpr unsigned kTiny = (127 - 80) << 23, kInfinity = 255 << 23;
      if (smallest < 2 * kTiny || (__float_as_uint(s.s0) & kInfinity) == kInfinity) {
        s = GroupMoments::empty();
#pragma unroll 1
        for (int trip = 0; trip < count; ++trip) s = GroupMoments::add(s, column(trip));
      }
      s.n = count;
      s = Order::join_threads(s);
      const Pair group = {{__shfl_sync(~0u, s.s0, 0), __shfl_sync(~0u, s.s1, 0)}};
      if (number % 32 < BLOCKS) shared.mailbox.send(group, &shared.groups[number / 32], number % 32);
    }
    __syncthreads();  // where idle warps take no turns from the others
    shared.mailbox.wait();
    State groups[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) groups[i] = {shared.groups[i].at[0], shared.groups[i].at[1], 0};
    return Order::join_groups(groups);
  }
};
)";

bool is_widened_load(const Kernel& reduction) {
  const std::vector<Node>& nodes = reduction.nodes;
  return nodes[0].code == Opcode::Load &&
         (nodes.size() == 1 || (nodes.size() == 2 && nodes[1].code == Opcode::Cast && is_half(nodes[0].dtype)));
}

bool has_aligned_rows(const Kernel& reduction, const Access& load, const Buffer& buffer) {
  const auto is_aligned = [&](int64_t elements) { return elements * size_of(load.dtype) % 16 == 0; };
  return reduction.sizes.back() == reduction.reduction.length && load.strides.back() == 1 && buffer.alignment >= 16 &&
         is_aligned(load.offset) && is_aligned(reduction.sizes.back()) &&
         std::all_of(load.strides.begin(), load.strides.end() - 1, is_aligned);
}

}  // namespace

int cluster_size(const Kernel& staged, std::span<const Buffer> buffers) {
  const Kernel& first = staged.stages[0];
  if (!first.reduction.may_use_cluster || first.reduction.length <= kLongestSharedRow || !is_widened_load(first)) {
    return 1;
  }
  const Access& load = first.nodes[0].access;
  const int64_t bytes = first.reduction.length * size_of(load.dtype);
  if (!has_aligned_rows(first, load, buffers[load.buffer]) || bytes > kLargestCluster * kMostKeptBytes) return 1;
  for (size_t i = 1; i < staged.stages.size(); ++i) {
    const Kernel& stage = staged.stages[i];
    const std::vector<BufferId> writes = stage.writes();
    const bool is_scalar = stage.numel() == staged.numel() && std::ranges::count(writes, load.buffer) == 0;
    if (stage.reduction || (!is_scalar && i + 1 < staged.stages.size())) return 1;
  }
  int blocks = 2;
  while (blocks < kLargestCluster && (bytes > blocks * kBestKeptBytes || staged.numel() * blocks < kBlocksThatFill)) {
    blocks *= 2;
  }
  return blocks;
}

std::string_view cuda_cluster_instructions() { return kClusterInstructions; }

std::string_view cuda_cluster_prelude() { return kClusterSource; }

std::string cluster_reducer(const CudaLayout& layout) {
  const Kernel& first = layout.stages[0].kernel;
  return fmt::format("ClusterReducer<{}, {}, {}, {}>", memory_type(first.nodes[0].dtype), first.reduction.length,
                     layout.blocks, layout.threads());
}

int64_t cluster_shared_bytes(const CudaLayout& layout) {
  const Kernel& first = layout.stages[0].kernel;
  const int64_t trips = divide_up(first.reduction.length, kClusterColumns);
  const int64_t pairs = kClusterColumns / kWarp + trips + 1;
  return trips * kClusterColumns / layout.blocks * size_of(first.nodes[0].dtype) + pairs * 8;
}

int64_t cluster_residents(const CudaLayout& layout) {
  return std::min(kResidentThreads / layout.threads(), kResidentBytes / cluster_shared_bytes(layout));
}

}  // namespace respool
