// On Hopper warpgroups multiply straight from shared memory.

// Groups of eight rows lie 1024 bytes apart, with the 128-byte swizzle.
__device__ __forceinline__ unsigned long long describe(unsigned address) {
  return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// wgmma takes 64 rows whatever the tile has. The others are what follows in shared memory, and their sums are dropped.
// The swizzle goes by the address, so a slab may start at any row.
template <typename T, unsigned SLABS>
__device__ __forceinline__ void add_turn(const Pipeline<T>& pipe, unsigned turn, unsigned first_row, Sums<T>& sums) {
  using P = Pipeline<T>;
  const unsigned long long input = describe(pipe.input(turn) + first_row * kSlabRowBytes);
  const unsigned long long weights = describe(pipe.weight(turn, 0));
  pipe.wait_until_full(turn);
  if constexpr (T::UNPACK_WARPS > 0) order_stores_before_async_unit();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (unsigned k = 0; k < SLABS * 4; ++k) {
#pragma unroll
    for (unsigned w = 0; w < T::WEIGHTS; ++w) {
      T::wgmma(sums[0][w], input + (k / 4 * P::kInputSlab + k % 4 * 32) / 16,
               weights + (w * P::kWeightBytes + k / 4 * P::kWeightSlab + k % 4 * 32) / 16);
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
  if (turn % P::kTurnsOfPart > 0) pipe.release(turn - 1);
}

template <typename T>
__device__ __forceinline__ void add_part(const Pipeline<T>& pipe, unsigned first_turn, Sums<T>& sums) {
  using P = Pipeline<T>;
  constexpr bool kEndsShort = P::kSlabsOfLastTurn < T::STEP;
  const unsigned end = first_turn + P::kTurnsOfPart;
  const auto pin_sums = [&] {
#pragma unroll
    for (unsigned i = 0; i < T::WEIGHTS * T::COLUMNS / 2; ++i)
      asm volatile("" : "+f"(sums[0][i / (T::COLUMNS / 2)][i % (T::COLUMNS / 2)])::"memory");
  };
  const unsigned first_row = __shfl_sync(~0u, threadIdx.x / 128 * 64, 0);
  pin_sums();
#pragma unroll 1
  for (unsigned turn = first_turn; turn + kEndsShort < end; ++turn) add_turn<T, T::STEP>(pipe, turn, first_row, sums);
  if constexpr (kEndsShort) add_turn<T, P::kSlabsOfLastTurn>(pipe, end - 1, first_row, sums);
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_sums();
  pipe.release(end - 1);
}
