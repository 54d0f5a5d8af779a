// From compute capability 8.0 on, warps can copy a matmul's operands with cp.async.

struct Matrix {
  const char* data;
  unsigned long long rows, row_bytes;
};

template <typename T>
constexpr unsigned kArrivalsOfCopies = 32 * T::COPY_WARPS;

// What lies outside the matrix becomes zeros.
template <typename T, unsigned ROWS>
__device__ __forceinline__ void copy_slabs(const Matrix& matrix, unsigned to, unsigned first_row, unsigned first_slab) {
  constexpr unsigned kChunks = T::STEP * 8;  // of a row
#pragma unroll 4
  for (unsigned i = threadIdx.x - 32 * T::MATH_WARPS; i < ROWS * kChunks; i += 32 * T::COPY_WARPS) {
    const unsigned row = i / kChunks, chunk = i % kChunks, byte = first_slab * kSlabRowBytes + chunk * 16;
    const bool is_inside = first_row + row < matrix.rows && byte < T::DEPTH * 2;
    const char* from = matrix.data + (is_inside ? (first_row + row) * matrix.row_bytes + byte : 0);
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + swizzled(chunk / 8 * ROWS + row, chunk % 8)),
        "l"(from), "r"(is_inside ? 16 : 0)
        : "memory");
  }
}

template <typename T>
__device__ __forceinline__ void copy_operands(const Pipeline<T>& pipe, const Matrix* input,
                                              const Matrix* const* weights) {
  constexpr unsigned kCopied = T::UNPACK_WARPS > 0 ? 0 : T::WEIGHTS;
  const auto copy_weights = [&](unsigned turn) {
    for (int w = 0; w < int{kCopied}; ++w)
      copy_slabs<T, T::COLUMNS>(*weights[w], pipe.weight(turn, w), pipe.column, pipe.slab(turn));
  };
  const unsigned early = T::READS_EARLY ? min(T::STAGES, Pipeline<T>::kTurns) : 0;
#pragma unroll 1
  for (unsigned turn = 0; turn < early; ++turn) copy_weights(turn);
  wait_for_earlier_kernels();
#pragma unroll 1
  for (unsigned turn = 0; turn < Pipeline<T>::kTurns; ++turn) {
    pipe.wait_until_empty(turn);
    if (turn >= early) copy_weights(turn);
    copy_slabs<T, T::ROWS>(*input, pipe.input(turn), pipe.row, pipe.slab(turn));
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(pipe.full(turn).address) : "memory");
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
