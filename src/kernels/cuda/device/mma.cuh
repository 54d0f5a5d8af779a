// From compute capability 8.0 on, warps can multiply in registers.

__device__ __forceinline__ void load_fragments(unsigned (&to)[4], unsigned address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

template <typename T, unsigned SLABS>
__device__ __forceinline__ void add_turn(const Pipeline<T>& pipe, unsigned turn, Sums<T>& sums) {
  constexpr unsigned kRowTiles = T::WARP_ROWS / 16, kColumnTiles = T::WARP_COLUMNS / 8;
  const unsigned lane = threadIdx.x % 32, row = warp_row<T>() + lane % 16, column = warp_column<T>() + lane % 8;
  pipe.wait_until_full(turn);
#pragma unroll
  for (unsigned half = 0; half < SLABS * 2; ++half) {  // of a slab
    const unsigned slab = half / 2, chunk = half % 2 * 4;
    unsigned inputs[kRowTiles][2][4];
#pragma unroll
    for (unsigned i = 0; i < kRowTiles * 2; ++i) {
      const unsigned own_row = min(row + i / 2 * 16, T::ROWS - 1);
      load_fragments(inputs[i / 2][i % 2],
                     pipe.input(turn) + swizzled(slab * T::ROWS + own_row, chunk + i % 2 * 2 + lane / 16));
    }
#pragma unroll
    for (unsigned j = 0; j < T::WEIGHTS * kColumnTiles; ++j) {
      const unsigned w = j / kColumnTiles, tile = j % kColumnTiles;
      unsigned weights[4];
      load_fragments(weights, pipe.weight(turn, w) + swizzled(slab * T::COLUMNS + column + tile * 8, chunk + lane / 8));
#pragma unroll
      for (unsigned i = 0; i < kRowTiles * 2; ++i) {
        const unsigned k = i / kRowTiles;
        mma<T>(&sums[i % kRowTiles][w][tile * 4], inputs[i % kRowTiles][k], weights + k * 2);
      }
    }
  }
  pipe.release(turn);
}

template <typename T>
__device__ __forceinline__ void add_part(const Pipeline<T>& pipe, unsigned first_turn, Sums<T>& sums) {
  using P = Pipeline<T>;
  constexpr bool kEndsShort = P::kSlabsOfLastTurn < T::STEP;
  const unsigned end = first_turn + P::kTurnsOfPart;
#pragma unroll 1
  for (unsigned turn = first_turn; turn + kEndsShort < end; ++turn) add_turn<T, T::STEP>(pipe, turn, sums);
  if constexpr (kEndsShort) add_turn<T, P::kSlabsOfLastTurn>(pipe, end - 1, sums);
}
