// What a matmul's warps pass each other. A stage of shared memory holds STEP slabs of the input and of each weight. A
// slab is 64 values of K for each row, and the eight 16-byte chunks of a row are swizzled as TMA's 128-byte mode does.
constexpr unsigned kSlabRowBytes = 128;

__device__ __forceinline__ unsigned swizzled(unsigned row, unsigned chunk) {
  return row * kSlabRowBytes + (chunk ^ row % 8) * 16;
}

// TMA and wgmma do not otherwise see ordinary stores to shared memory.
__device__ __forceinline__ void order_stores_before_async_unit() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

struct Barrier {
  unsigned address;

  __device__ __forceinline__ void init(unsigned arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
  }
  __device__ __forceinline__ void wait(unsigned parity) const {
#if __CUDA_ARCH__ >= 900
#define RESPOOL_WAIT "try_wait"
#else
#define RESPOOL_WAIT "test_wait"
#endif
    asm volatile("{ .reg .pred done; again: mbarrier." RESPOOL_WAIT
                 ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
  }
};

// The stages of a block, which are used in turn. `T` has the constants of a tiling.
template <typename T>
struct Pipeline {
  static constexpr unsigned kInputSlab = T::ROWS * kSlabRowBytes, kWeightSlab = T::COLUMNS * kSlabRowBytes;
  static constexpr unsigned kInputBytes = T::STEP * kInputSlab, kWeightBytes = T::STEP * kWeightSlab;
  static constexpr unsigned kInputRoom = (kInputBytes + 1023) / 1024 * 1024;  // the swizzle repeats after that
  static constexpr unsigned kStageBytes = kInputRoom + T::WEIGHTS * kWeightBytes;
  // A part of K has PART slabs, so its last turn may bring more than it needs. Each of the BLOCKS of a cluster takes
  // one part, and a block without a cluster takes all.
  static constexpr unsigned kTurnsOfPart = (T::PART + T::STEP - 1) / T::STEP;
  static constexpr unsigned kSlabsOfLastTurn = T::PART - (kTurnsOfPart - 1) * T::STEP;
  static constexpr unsigned kTurns = T::PARTS / T::BLOCKS * kTurnsOfPart;

  unsigned stages, barriers;  // addresses
  unsigned row, column, first_slab;

  __device__ __forceinline__ unsigned input(unsigned turn) const { return stages + turn % T::STAGES * kStageBytes; }
  __device__ __forceinline__ unsigned weight(unsigned turn, unsigned w) const {
    return input(turn) + kInputRoom + w * kWeightBytes;
  }
  __device__ __forceinline__ unsigned slab(unsigned turn) const {
    return first_slab +
           (kTurns == kTurnsOfPart ? turn * T::STEP : turn / kTurnsOfPart * T::PART + turn % kTurnsOfPart * T::STEP);
  }
  __device__ __forceinline__ Barrier full(unsigned turn) const { return {barriers + turn % T::STAGES * 16}; }
  __device__ __forceinline__ Barrier empty(unsigned turn) const { return {full(turn).address + 8}; }
  __device__ __forceinline__ void wait_until_full(unsigned turn) const { full(turn).wait(turn / T::STAGES % 2); }
  __device__ __forceinline__ void wait_until_empty(unsigned turn) const {
    if (turn >= T::STAGES) empty(turn).wait((turn / T::STAGES - 1) % 2);
  }
  // Each warp that multiplies calls this once a turn.
  __device__ __forceinline__ void release(unsigned turn) const {
    if (turn + T::STAGES < kTurns) arrive_as_warp(empty(turn));
  }
  // One lane would do for any form, but racecheck does not follow an order through __syncwarp and then a barrier.
  static __device__ __forceinline__ void arrive_as_warp(Barrier barrier) {
    __syncwarp();
    if (threadIdx.x % 32 < T::ARRIVING_LANES) barrier.arrive();
  }
};

// By warp: the tiles of 16 rows that it has, the weights, and four values for each eight columns.
template <typename T>
using Sums = float[T::WARP_ROWS / 16][T::WEIGHTS][T::WARP_COLUMNS / 2];

template <typename T>
__device__ __forceinline__ unsigned warp_row() {
  return threadIdx.x / 32 / (T::COLUMNS / T::WARP_COLUMNS) * T::WARP_ROWS;
}
template <typename T>
__device__ __forceinline__ unsigned warp_column() {
  return threadIdx.x / 32 % (T::COLUMNS / T::WARP_COLUMNS) * T::WARP_COLUMNS;
}
