// On Hopper one thread copies a matmul's operands, with the tensor memory accelerator.

// A tensor map of boxes of [slabs][rows][64]. What lies outside the matrix reads as zeros.
struct alignas(64) Matrix {
  unsigned long long words[16];
};

template <typename T>
constexpr unsigned kArrivalsOfCopies = 1;

template <typename T>
__device__ __forceinline__ void copy_box(const Matrix* matrix, unsigned to, Barrier full, unsigned row, unsigned slab,
                                         unsigned long long policy) {
  // Where K ends inside a slab, the map has only one, as wide as the matrix.
  constexpr bool kIsRagged = T::DEPTH % 64 != 0;
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
      "l"(matrix), "r"(full.address), "r"(kIsRagged ? slab * 64 : 0), "r"(row), "r"(kIsRagged ? 0 : slab), "l"(policy)
      : "memory");
}

template <typename T>
__device__ __forceinline__ void copy_operands(const Pipeline<T>& pipe, const Matrix* input,
                                              const Matrix* const* weights) {
  using P = Pipeline<T>;
  if (threadIdx.x % 32 != 0) return;
  constexpr unsigned kCopied = T::UNPACK_WARPS > 0 ? 0 : T::WEIGHTS;
  unsigned long long usual, once;  // weights would otherwise push the activations out of L2
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  const auto copy_weights = [&](unsigned turn) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(pipe.full(turn).address),
                 "r"(P::kInputBytes + kCopied * P::kWeightBytes)
                 : "memory");
    for (int w = 0; w < int{kCopied}; ++w)
      copy_box<T>(weights[w], pipe.weight(turn, w), pipe.full(turn), pipe.column, pipe.slab(turn), once);
  };
  asm volatile("prefetch.tensormap [%0];" ::"l"(input) : "memory");
  const unsigned early = T::READS_EARLY ? min(T::STAGES, P::kTurns) : 0;
#pragma unroll 1
  for (unsigned turn = 0; turn < early; ++turn) copy_weights(turn);
  wait_for_earlier_kernels();
#pragma unroll 1
  for (unsigned turn = 0; turn < P::kTurns; ++turn) {
    pipe.wait_until_empty(turn);
    if (turn >= early) copy_weights(turn);
    copy_box<T>(input, pipe.input(turn), pipe.full(turn), pipe.row, pipe.slab(turn), usual);
  }
}
