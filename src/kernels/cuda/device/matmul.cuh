// One tile of a matmul. Each sum adds its products along K in order, sixteen at a time, as cuBLAS does. Where K has
// several parts, each starts from zero, and they are added in order.

__device__ __forceinline__ void sync_blocks_of_tile() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
#endif
}

template <typename T>
__device__ __forceinline__ void sync_math_warps() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * T::MATH_WARPS) : "memory");
}

// One of a word's bytes, by way of a float whose last bits it is. The conversion instruction has an eighth of the rate.
template <bool IS_SIGNED>
__device__ __forceinline__ float byte_to_float(unsigned word, unsigned byte) {
  const unsigned bits = __byte_perm(IS_SIGNED ? word ^ 0x80808080u : word, 0x4b000000u, 0x7650 + byte);
  return __fsub_rn(__uint_as_float(bits), 0x1p23f + (IS_SIGNED ? 128 : 0));
}

// The two calls for a pair become one instruction.
__device__ __forceinline__ unsigned short to_f16_of_pair(float first, float second, unsigned which) {
  unsigned short halves[2];
  asm("{ .reg .b32 pair; cvt.rn.f16x2.f32 pair, %3, %2; mov.b32 {%0, %1}, pair; }"
      : "=h"(halves[0]), "=h"(halves[1])
      : "f"(first), "f"(second));
  return halves[which];
}

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Computes the weights in place of copying them. What a turn needs is loaded AHEAD turns before it, and
// requested into L2 before that.
template <typename T, typename Job>
__device__ __forceinline__ void unpack_weights(const Pipeline<T>& pipe, const Job& job) {
  constexpr unsigned kThreads = 32 * T::UNPACK_WARPS, kChunks = T::STEP * 8, kTurns = Pipeline<T>::kTurns;
  constexpr unsigned kRowsAtOnce = kThreads / kChunks, kRounds = T::COLUMNS / kRowsAtOnce;
  constexpr unsigned kRequested = T::AHEAD + 2;
  static_assert(kRounds * kRowsAtOnce == T::COLUMNS);
  const unsigned t = threadIdx.x - 32 * (T::MATH_WARPS + T::COPY_WARPS), row = t / kChunks, chunk = t % kChunks;
  typename Job::Packed packed[T::AHEAD][T::WEIGHTS * kRounds];
  const auto depth = [&](unsigned turn) { return pipe.slab(turn) * 64 + chunk * 8; };
  // Past the last column it repeats that one, and past the end of K the input is zero.
  const auto column = [&](unsigned i) { return min(pipe.column + row + i % kRounds * kRowsAtOnce, job.columns - 1); };
  const auto fetch = [&](unsigned turn, typename Job::Packed* to) {
#pragma unroll
    for (unsigned i = 0; i < T::WEIGHTS * kRounds; ++i) {
      job.fetch(i / kRounds, column(i), min(depth(turn), T::DEPTH - 8), to[i]);
    }
  };
  const auto request = [&](unsigned turn) {
    if (turn >= kTurns) return;
#pragma unroll
    for (unsigned i = 0; i < T::WEIGHTS * kRounds; ++i)
      job.request(i / kRounds, column(i), min(depth(turn), T::DEPTH - 8));
  };
#pragma unroll
  for (unsigned turn = 0; turn < T::AHEAD; ++turn) fetch(turn, packed[turn]);
#pragma unroll 1
  for (unsigned turn = T::AHEAD; turn < kRequested; ++turn) request(turn);
#pragma unroll 1
  for (unsigned first = 0; first < kTurns; first += T::AHEAD) {
#pragma unroll
    for (unsigned slot = 0; slot < T::AHEAD; ++slot) {
      const unsigned turn = first + slot;
      if (kTurns % T::AHEAD != 0 && turn >= kTurns) break;
      pipe.wait_until_empty(turn);
#pragma unroll
      for (unsigned i = 0; i < T::WEIGHTS * kRounds; ++i) {
        constexpr bool kOverruns = T::PARTS * T::PART * 64 > T::DEPTH;
        Pack<unsigned, 4> values = job.unpack(i / kRounds, packed[slot][i]);
        if (kOverruns && depth(turn) >= T::DEPTH) values = {};  // an infinity times that zero would be NaN
        const unsigned place = swizzled(chunk / 8 * T::COLUMNS + row + i % kRounds * kRowsAtOnce, chunk % 8);
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(pipe.weight(turn, i / kRounds) + place),
                     "r"(values.at[0]), "r"(values.at[1]), "r"(values.at[2]), "r"(values.at[3])
                     : "memory");
      }
      pipe.arrive_as_warp(pipe.full(turn));
      if (turn + T::AHEAD < kTurns) fetch(turn + T::AHEAD, packed[slot]);
      request(turn + kRequested);
    }
  }
}

template <typename T>
constexpr unsigned kSumsPitch = T::COLUMNS + (T::COLUMNS % 16 == 0 ? 8 : 0);

// Leaves the tile's sums in shared memory, over the stages, as [weight][row][pitch].
template <typename T>
__device__ __forceinline__ void multiply(const Pipeline<T>& pipe, float* tile) {
  using P = Pipeline<T>;
  constexpr unsigned kCount = sizeof(Sums<T>) / sizeof(float), kOfWeight = T::WARP_COLUMNS / 2;
  const auto add_rounded_part = [&](unsigned turn, Sums<T>& part) {
    add_part(pipe, turn, part);
    if constexpr (T::ROUNDS_PARTS) {
#pragma unroll
      for (unsigned i = 0; i < kCount; ++i) {
        float& sum = (&part[0][0][0])[i];
        sum = T::IS_BF16 ? round_bf16(sum) : from_f16(to_f16(sum));
      }
    }
  };
  Sums<T> sums = {};
  add_rounded_part(0, sums);
#pragma unroll 1
  for (unsigned turn = P::kTurnsOfPart; turn < P::kTurns; turn += P::kTurnsOfPart) {
    Sums<T> part = {};
    add_rounded_part(turn, part);
#pragma unroll
    for (unsigned i = 0; i < kCount; ++i) (&sums[0][0][0])[i] = __fadd_rn((&sums[0][0][0])[i], (&part[0][0][0])[i]);
  }
  sync_math_warps<T>();
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (unsigned i = 0; i < kCount; i += 2) {
    const unsigned j = i % kOfWeight, w = i / kOfWeight % T::WEIGHTS, row_tile = i / kOfWeight / T::WEIGHTS;
    const unsigned row = warp_row<T>() + row_tile * 16 + j % 4 * 4 + lane / 4;
    float* to = tile + (w * T::ROWS + row) * kSumsPitch<T> + warp_column<T>() + j / 4 * 8 + lane % 4 * 2;
    if (row < T::ROWS) *(Pack<float, 2>*)to = {{sums[row_tile][w][j], sums[row_tile][w][j + 1]}};
  }
}

template <typename T>
__device__ __forceinline__ Pack<float, T::VECTOR> total_at(const float* sums) {
  if constexpr (T::BLOCKS == 1) {
    return *(const Pack<float, T::VECTOR>*)sums;
  } else {
    Pack<float, T::VECTOR> total;
#pragma unroll
    for (unsigned block = 0; block < T::BLOCKS; ++block) {
      const Pack<float, T::VECTOR>* theirs;
      asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(sums), "r"(block));
      const Pack<float, T::VECTOR> part = *theirs;
#pragma unroll
      for (unsigned i = 0; i < T::VECTOR; ++i) total.at[i] = block ? __fadd_rn(total.at[i], part.at[i]) : part.at[i];
    }
    return total;
  }
}

// `Job` has the operands, and the code for what comes before and after the sums.
template <typename T, typename Job>
__device__ __forceinline__ void matmul_tile(const Job& job) {
  extern __shared__ char memory[];
  __shared__ unsigned long long barriers[2 * T::STAGES];
  const unsigned start = __cvta_generic_to_shared(memory), padding = -start % 1024;
  const unsigned rank = blockIdx.x % T::BLOCKS, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  // TMA is slow outside a matrix, so the last tile of rows overlaps the one before it.
  const unsigned overlap = job.row - min(job.row, T::ALL_ROWS - T::ROWS);
  const Pipeline<T> pipe{start + padding, (unsigned)__cvta_generic_to_shared(barriers), job.row - overlap, job.column,
                         rank * T::PART};
  if (threadIdx.x < T::STAGES) {
    pipe.full(threadIdx.x).init(kArrivalsOfCopies<T> + T::UNPACK_WARPS * T::ARRIVING_LANES);
    pipe.empty(threadIdx.x).init(T::MATH_WARPS * T::ARRIVING_LANES);
    order_stores_before_async_unit();
  }
  __syncthreads();
  if (job.leads) let_next_kernel_start();

  if (warp >= T::MATH_WARPS) {
    if (warp < T::MATH_WARPS + T::COPY_WARPS) {
      copy_operands(pipe, job.input, job.weights);
    } else if constexpr (T::UNPACK_WARPS > 0) {
      if (!T::READS_EARLY) wait_for_earlier_kernels();
      unpack_weights(pipe, job);
    }
    __syncwarp();
    if constexpr (T::BLOCKS > 1) {
      sync_blocks_of_tile();
      sync_blocks_of_tile();
    }
    return;
  }

  // An item is a vector of one row. The first ones' operands are loaded before the sums, whose time hides that.
  constexpr unsigned kInRow = T::COLUMNS / T::VECTOR, kThreads = 32 * T::MATH_WARPS * T::BLOCKS;
  const unsigned t = rank * 32 * T::MATH_WARPS + threadIdx.x, items = min(T::ROWS, T::ALL_ROWS - job.row) * kInRow;
  typename Job::Loaded loaded[T::ITEMS];
  const auto row_of = [&](unsigned item) { return item / kInRow; };
  const auto column_of = [&](unsigned item) { return item % kInRow * T::VECTOR; };
  const auto exists = [&](unsigned item) { return item < items && job.column + column_of(item) < job.columns; };
  const auto load = [&](unsigned first) {
#pragma unroll
    for (unsigned i = 0, item = first + t; i < T::ITEMS; ++i, item += kThreads) {
      if (exists(item)) job.load(job.row + row_of(item), job.column + column_of(item), loaded[i]);
    }
  };
  float* const tile = (float*)(memory + padding);
  wait_for_earlier_kernels();
  load(0);
  multiply(pipe, tile);
  if constexpr (T::BLOCKS > 1) {
    sync_blocks_of_tile();
  } else {
    sync_math_warps<T>();
  }
#pragma unroll 1
  for (unsigned first = 0; first < T::ROWS * kInRow; first += T::ITEMS * kThreads) {
    if (first > 0) load(first);
#pragma unroll
    for (unsigned i = 0, item = first + t; i < T::ITEMS; ++i, item += kThreads) {
      if (!exists(item)) continue;
      Pack<float, T::VECTOR> sums[T::WEIGHTS];
#pragma unroll
      for (unsigned w = 0; w < T::WEIGHTS; ++w)
        sums[w] = total_at<T>(tile + (w * T::ROWS + overlap + row_of(item)) * kSumsPitch<T> + column_of(item));
      job.finish(job.row + row_of(item), job.column + column_of(item), loaded[i], sums);
    }
  }
  if constexpr (T::BLOCKS > 1) sync_blocks_of_tile();  // the others may still read this block's sums
}
