// Welford's step divides by the count n. With 1/n as the sum of two floats, fma(x, high, x * low) is within 2^-22
// units in the last place of x/n, which is at least 1/2n of a unit from a tie. So it rounds as the division does,
// unless something underflows or is not finite. A column in which that may have happened is done again by dividing.
template <typename T, int LENGTH, int VECTOR, int BLOCKS, int THREADS>
struct ClusterReducer {
  using Order = Reducer<GroupMoments, LENGTH, 32, 16, VECTOR, 1, 16, 512>;
  using Pair = Pack<float, 2>;
  using Cell = Pack<T, VECTOR>;
  static constexpr int kColumns = 512 / BLOCKS, kTrip = 512 * VECTOR, kTrips = (LENGTH + kTrip - 1) / kTrip;
  static constexpr int kLanes = 16 / sizeof(T), kTripsACopy = THREADS * kLanes / (kColumns * VECTOR);
  struct Shared {
    Pack<T, kLanes> kept[kTrips * kColumns * VECTOR / kLanes];
    Pair groups[16], reciprocals[kTrips * VECTOR];
    Mailbox mailbox;
  };
  Shared& shared = *(Shared*)shared_memory();
  const unsigned rank = blockIdx.x % BLOCKS;
  State s = GroupMoments::empty();
  unsigned smallest = ~0u;  // of the steps that are not 0: twice its bits, less 1

  // Of the units of LANES elements in the whole row, this thread's first. Those after it are BLOCKS * THREADS apart.
  template <int LANES>
  __device__ __forceinline__ unsigned place() const {
    constexpr unsigned kUnits = kColumns * VECTOR / LANES;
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
      if ((copy + 1) * kTripsACopy * kTrip <= LENGTH || first + copy * kTripsACopy * kTrip < LENGTH) {
        start_copy(&shared.kept[threadIdx.x + copy * THREADS], row + first + copy * kTripsACopy * kTrip);
      }
    }
    for (int taken = threadIdx.x; taken < kTrips * VECTOR; taken += THREADS) {
      const float n = taken + 1, high = __fdiv_rn(1, n);
      shared.reciprocals[taken] = Pair{{high, __fmul_rn(__fmaf_rn(-n, high, 1), high)}};
    }
    wait_for_announced_blocks();
  }
  // Keeps the device's memory busy while the blocks that are resident compute.
  __device__ __forceinline__ void prefetch_share(const T* row) const {
    constexpr int kShare = LENGTH / kLanes / BLOCKS * kLanes;
    if (threadIdx.x == THREADS - 1) prefetch(row + rank * kShare, kShare * sizeof(T));
  }
  __device__ __forceinline__ void add(float x, int taken) {
    const Pair reciprocal = shared.reciprocals[taken];
    const float step = __fsub_rn(x, s.s0);
    s.s0 = __fadd_rn(s.s0, __fmaf_rn(step, reciprocal.at[0], __fmul_rn(step, reciprocal.at[1])));
    s.s1 = __fmaf_rn(step, __fsub_rn(x, s.s0), s.s1);
    smallest = min(smallest, __float_as_uint(step) * 2 - 1);
  }
  // Every thread of the cluster calls it, and gets the result.
  template <typename Widen>
  __device__ __forceinline__ State reduce(Widen widen) {
    const auto column = [&](int trip) -> const Cell& { return ((const Cell*)kept())[trip * kColumns + threadIdx.x]; };
    const auto add_cell = [&](int trip) {
      const Cell cell = column(trip);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) add(widen(cell.at[i]), trip * VECTOR + i);
    };
    const unsigned number = rank * kColumns + threadIdx.x;
    wait_for_copies();
    __syncthreads();
    if (threadIdx.x < kColumns) {
#pragma unroll(16 / VECTOR)
      for (int trip = 0; trip < LENGTH / kTrip; ++trip) add_cell(trip);
      const int trips = LENGTH / kTrip + (number < LENGTH % kTrip / VECTOR), count = trips * VECTOR;
      if (trips > LENGTH / kTrip) add_cell(LENGTH / kTrip);
      constexpr unsigned kTiny = (127 - 80) << 23, kInfinity = 255 << 23;
      if (smallest < 2 * kTiny || (__float_as_uint(s.s0) & kInfinity) == kInfinity) {
        s = GroupMoments::empty();
#pragma unroll 1
        for (int i = 0; i < count; ++i) s = GroupMoments::add(s, widen(column(i / VECTOR).at[i % VECTOR]));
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
