// Attention of 16 queries over few keys. The warps share the keys out, so each waits for memory about once. Operands go
// straight to registers in 16-byte loads: any order of the depth will do for queries and keys if it is the same, and
// the order of the values' columns is undone at the end.

struct Rows {
  const unsigned short* start;
  unsigned stride;

  // Eight values, or zeros outside the matrix.
  template <typename T>
  __device__ __forceinline__ Pack<unsigned, 4> load(unsigned row, unsigned rows, unsigned column) const {
    if (row >= rows || column >= T::DEPTH) return {};
    return *(const Pack<unsigned, 4>*)(start + row * stride + column);
  }
};

template <typename T>
__device__ __forceinline__ unsigned rounded_pair(float first, float second) {
  return T::IS_BF16 ? round_bf16_pair(first, second) : to_f16(first) | (unsigned)to_f16(second) << 16;
}

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }

// What to take from scores before exp2. Where all are masked, each then weighs 0.
__device__ __forceinline__ float offset_for(float largest) { return largest == minus_infinity() ? 0 : largest; }

// One warp's share of two rows for each four threads.
template <typename T>
struct Partial {
  static constexpr unsigned kSlabs = (T::DEPTH + 63) / 64;
  float largest[2] = {minus_infinity(), minus_infinity()};
  float total[2] = {};  // of this thread's weights
  float sums[kSlabs][8][4] = {};

  __device__ __forceinline__ void weigh(float (&scores)[2 * T::TILES][4]) {
#pragma unroll
    for (unsigned r = 0; r < 2; ++r) {
      float top = largest[r];
#pragma unroll
      for (unsigned i = 0; i < 4 * T::TILES; ++i) top = fmaxf(top, scores[i / 2][2 * r + i % 2]);
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      const float offset = offset_for(top), shrink = quick_exp2(largest[r] - offset);
      largest[r] = top;
      total[r] *= shrink;
#pragma unroll
      for (unsigned i = 0; i < 16 * kSlabs; ++i) sums[i / 16][i / 2 % 8][2 * r + i % 2] *= shrink;
#pragma unroll
      for (unsigned i = 0; i < 4 * T::TILES; ++i) {
        float& score = scores[i / 2][2 * r + i % 2];
        score = quick_exp2(score - offset);
        total[r] += score;
      }
    }
  }

  // `values` has the four keys that this thread gives to the product.
  __device__ __forceinline__ void add(const float* weights, const Pack<unsigned, 4> (&values)[4][kSlabs]) {
    unsigned a[4];
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) a[i] = rounded_pair<T>(weights[2 * i], weights[2 * i + 1]);
#pragma unroll
    for (unsigned i = 0; i < 8 * kSlabs; ++i) {
      const unsigned slab = i / 8, word = i % 8 / 2, halves = i % 2 ? 0x7632 : 0x5410;
      const unsigned b[2] = {__byte_perm(values[0][slab].at[word], values[1][slab].at[word], halves),
                             __byte_perm(values[2][slab].at[word], values[3][slab].at[word], halves)};
      mma<T>(sums[slab][i % 8], a, b);
    }
  }
};

template <typename T>
__device__ __forceinline__ Partial<T> attend_in_warp(unsigned first_query, Rows queries, Rows keys, Rows values,
                                                     Rows mask, float scale) {
  constexpr unsigned kSlabs = Partial<T>::kSlabs, kKeysOfTurn = 16 * T::TILES;
  constexpr float kLog2OfE = 1.44269504f;  // by which the lowest bfloat16 overflows, as it does in torch's back ends
  const unsigned group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  Pack<unsigned, 4> query[2][2 * kSlabs];
#pragma unroll
  for (unsigned i = 0; i < 4 * kSlabs; ++i)
    query[i % 2][i / 2] = queries.load<T>(first_query + group + i % 2 * 8, T::QUERIES, i / 2 * 32 + member * 8);
  Partial<T> partial;
  const unsigned end = T::IS_CAUSAL ? min(T::KEYS, first_query + 16) : T::KEYS;
#pragma unroll 1
  for (unsigned first = threadIdx.x / 32 * kKeysOfTurn; first < end; first += T::WARPS * kKeysOfTurn) {
    Pack<unsigned, 4> key[2 * T::TILES][2 * kSlabs], value[T::TILES][4][kSlabs];
    float scores[2 * T::TILES][4] = {}, bias[2 * T::TILES][4] = {};
#pragma unroll
    for (unsigned i = 0; i < 4 * T::TILES * kSlabs; ++i) {
      const unsigned eight = i / (2 * kSlabs), piece = i % (2 * kSlabs), n = i / kSlabs, slab = i % kSlabs;
      key[eight][piece] = keys.load<T>(first + eight * 8 + group, end, piece * 32 + member * 8);
      value[n / 4][n % 4][slab] = values.load<T>(first + n / 2 * 8 + member * 2 + n % 2, end, slab * 64 + group * 8);
    }
#pragma unroll
    for (unsigned i = 0; i < 8 * T::TILES; ++i) {
      const unsigned row = first_query + group + i % 4 / 2 * 8, column = first + i / 4 * 8 + member * 2 + i % 2;
      if (column >= end || (T::IS_CAUSAL && column > row)) {
        bias[i / 4][i % 4] = minus_infinity();
      } else if (T::HAS_MASK && row < T::QUERIES) {
        const unsigned short bits = mask.start[row * mask.stride + column];
        bias[i / 4][i % 4] = T::IS_BF16 ? __uint_as_float((unsigned)bits << 16) : from_f16(bits);
      }
    }
#pragma unroll
    for (unsigned i = 0; i < 4 * kSlabs; ++i) {
      const unsigned piece = i / 2, word = i % 2 * 2;
      if (piece * 32 >= T::DEPTH) break;
      const unsigned a[4] = {query[0][piece].at[word], query[1][piece].at[word], query[0][piece].at[word + 1],
                             query[1][piece].at[word + 1]};
#pragma unroll
      for (unsigned eight = 0; eight < 2 * T::TILES; ++eight) mma<T>(scores[eight], a, key[eight][piece].at + word);
    }
#pragma unroll
    for (unsigned i = 0; i < 8 * T::TILES; ++i)
      scores[i / 4][i % 4] = fmaf(scores[i / 4][i % 4], scale, bias[i / 4][i % 4]) * kLog2OfE;
    partial.weigh(scores);
#pragma unroll
    for (unsigned tile = 0; tile < T::TILES; ++tile) partial.add(&scores[0][0] + 8 * tile, value[tile]);
  }
  return partial;
}

// Shared memory has T::PITCH floats for each warp and query: the sums, and then the largest score and the total weight.
template <typename T>
__device__ __forceinline__ void attend(unsigned first_query, Rows queries, Rows keys, Rows values, Rows mask,
                                       unsigned short* result, unsigned result_stride, float scale, bool leads) {
  extern __shared__ Pack<float, 4> memory[];
  float* const shared = memory[0].at;
  if (leads) let_next_kernel_start();
  wait_for_earlier_kernels();
  Partial<T> partial = attend_in_warp<T>(first_query, queries, keys, values, mask, scale);
#pragma unroll
  for (unsigned r = 0; r < 2; ++r) {
    float* const row = shared + (threadIdx.x / 32 * 16 + r * 8 + threadIdx.x % 32 / 4) * T::PITCH;
    float total = partial.total[r] + __shfl_xor_sync(~0u, partial.total[r], 1);
    total += __shfl_xor_sync(~0u, total, 2);
    if (threadIdx.x % 4 == 0) *(Pack<float, 2>*)(row + T::DEPTH) = {{partial.largest[r], total}};
#pragma unroll
    for (unsigned i = 0; i < 4 * Partial<T>::kSlabs; ++i) {
      const unsigned column = i / 4 * 64 + threadIdx.x % 4 * 16 + i % 4 * 4, which = 2 * r + i % 4 / 2;
      const auto* sums = partial.sums[i / 4] + i % 2 * 4;
      if (column < T::DEPTH)
        *(Pack<float, 4>*)(row + column) = {{sums[0][which], sums[1][which], sums[2][which], sums[3][which]}};
    }
  }
  __syncthreads();
  constexpr unsigned kInRow = T::DEPTH / 4;
  for (unsigned item = threadIdx.x; item < min(16u, T::QUERIES - first_query) * kInRow; item += 32 * T::WARPS) {
    const unsigned query = item / kInRow, column = item % kInRow * 4;
    const auto row = [&](unsigned warp) { return shared + (warp * 16 + query) * T::PITCH; };
    float largest = minus_infinity(), total = 0, sums[4] = {};
#pragma unroll
    for (unsigned warp = 0; warp < T::WARPS; ++warp) largest = fmaxf(largest, row(warp)[T::DEPTH]);
#pragma unroll
    for (unsigned warp = 0; warp < T::WARPS; ++warp) {
      const float weight = quick_exp2(row(warp)[T::DEPTH] - offset_for(largest));
      const Pack<float, 4> part = *(const Pack<float, 4>*)(row(warp) + column);
      total += weight * row(warp)[T::DEPTH + 1];
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) sums[i] += weight * part.at[i];
    }
    const float share = total == 0 ? 0 : 1 / total;
    *(Pack<unsigned, 2>*)(result + (first_query + query) * result_stride + column) = {
        {rounded_pair<T>(sums[0] * share, sums[1] * share), rounded_pair<T>(sums[2] * share, sums[3] * share)}};
  }
}
