// Decodes the chunks of codec.h, one to a block of 512 threads. Each thread takes 32 values.
constexpr unsigned kValues = 1 << 14, kHeader = 64, kOwn = 32;

struct Offsets {
  unsigned of_chunk[512];
};

// The sum over the threads before this one.
__device__ __forceinline__ unsigned count_before(unsigned own) {
  __shared__ unsigned of_warp[16];
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  unsigned through = own;
#pragma unroll
  for (unsigned step = 1; step < 32; step *= 2) {
    const unsigned earlier = __shfl_up_sync(~0u, through, step);
    if (lane >= step) through += earlier;
  }
  if (lane == 31) of_warp[warp] = through;
  __syncthreads();
  for (unsigned other = 0; other < warp; ++other) through += of_warp[other];
  return through - own;
}

template <unsigned WIDTH>
__device__ __forceinline__ void decode(const unsigned char* chunk, unsigned short* to, unsigned count) {
  __shared__ unsigned char symbols[kHeader];
  if (threadIdx.x < kHeader) symbols[threadIdx.x] = chunk[threadIdx.x];
  const uint4* own = (const uint4*)(chunk + kHeader) + 2 * threadIdx.x;
  const uint4 low = own[0], high = own[1];
  const unsigned rest[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  unsigned words[WIDTH + 2] = {};
#pragma unroll
  for (int i = 0; i < int{WIDTH}; ++i)
    words[i] = ((const unsigned*)(chunk + kHeader + kValues))[threadIdx.x * WIDTH + i];
  const auto code = [&](unsigned i) {
    return __funnelshift_r(words[i * WIDTH / 32], words[i * WIDTH / 32 + 1], i * WIDTH % 32) & ((1 << WIDTH) - 1);
  };
  unsigned escapes = 0;
#pragma unroll
  for (unsigned i = 0; i < kOwn; ++i) escapes += code(i) == 0;
  const unsigned char* escape = chunk + kHeader + kValues + kValues / 8 * WIDTH + count_before(escapes);
#pragma unroll
  for (unsigned first = 0; first < kOwn; first += 8) {
    unsigned pairs[4];
#pragma unroll
    for (unsigned i = first; i < first + 8; i += 2) {
      const unsigned one = code(i) == 0 ? *escape++ : symbols[code(i)];
      const unsigned two = code(i + 1) == 0 ? *escape++ : symbols[code(i + 1)];
      const unsigned doubled = __byte_perm(rest[i / 4], 0, i % 4 == 0 ? 0x1100 : 0x3322);
      pairs[i / 2 % 4] = (doubled & 0x807f807fu) | one << 7 | two << 23;
    }
    const unsigned at = threadIdx.x * kOwn + first;
    if (at + 8 <= count) {
      *(uint4*)(to + at) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    } else {
#pragma unroll
      for (unsigned i = 0; i < 8; ++i) {
        if (at + i < count) to[at + i] = pairs[i / 2] >> i % 2 * 16;
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(512)
    respool_fused(const unsigned char* chunks, unsigned short* to, unsigned count,
                  const __grid_constant__ Offsets offsets) {
  const unsigned char* chunk = chunks + offsets.of_chunk[blockIdx.x];
  const unsigned first = blockIdx.x * kValues;
  switch (chunk[0]) {
    case 0:
      return decode<0>(chunk, to + first, count - first);
    case 3:
      return decode<3>(chunk, to + first, count - first);
    case 4:
      return decode<4>(chunk, to + first, count - first);
    default:
      return decode<6>(chunk, to + first, count - first);
  }
}
