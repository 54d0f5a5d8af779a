// A bfloat16 lives in a register as the float of the same value. The packed conversion is the faster instruction.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};
__device__ __forceinline__ float round_bf16(float x) {
  unsigned bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));
#else
  bits = __float_as_uint(x);
  bits = x != x ? 0x7fc00000u : (bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u;
#endif
  return __uint_as_float(bits);
}
// Two neighbours in memory, from values that are still to be rounded and from ones that are rounded.
__device__ __forceinline__ unsigned round_bf16_pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
#else
  return __float_as_uint(round_bf16(first)) >> 16 | __float_as_uint(round_bf16(second));
#endif
}
__device__ __forceinline__ unsigned bf16_pair(float first, float second) {
  return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}
__device__ __forceinline__ unsigned short to_f16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
__device__ __forceinline__ float from_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
// An 8-bit float lives in a register as its byte. E5M2 is the upper half of a float16, and E4M3 has the bits of one
// that is 256 times smaller.
__device__ __forceinline__ float from_e5m2(unsigned char bits) { return from_f16(bits << 8); }
__device__ __forceinline__ float from_e4m3(unsigned char bits) {
#if __CUDA_ARCH__ >= 890
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bits));
  return from_f16(pair);
#else
  return (bits & 0x7f) == 0x7f ? __uint_as_float(0x7fc00000u) : 256 * from_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7);
#endif
}
// Adding a power of two, and taking it away, rounds to BITS behind the point. Numbers below `normal` keep its spacing.
template <int BITS>
__device__ __forceinline__ float round_to_bits(float x, float normal) {
  const float power = __uint_as_float(__float_as_uint(fmaxf(fabsf(x), normal)) & 0x7f800000u) * (1 << (23 - BITS));
  return copysignf(__fsub_rn(__fadd_rn(fabsf(x), power), power), x);
}
__device__ __forceinline__ unsigned char to_e5m2(float x) {
  return to_f16(fabsf(x) < 65536 ? round_to_bits<2>(x, 0x1p-14f) : x) >> 8;
}
__device__ __forceinline__ unsigned char to_e4m3(float x) {
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
  return pair;
#else
  const unsigned short half = to_f16(round_to_bits<3>(fminf(fmaxf(x, -448), 448), 0x1p-6f) / 256);
  return x != x ? 0x7f : (half >> 8 & 0x80) | (half >> 7 & 0x7f);
#endif
}
// A kernel may be launched before the one in front of it has ended, and must neither load nor store until then.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// Lets the next kernel be launched as soon as there is room. It must itself wait for this one.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
// Into the L2 cache. All stores go through that, so a prefetch that comes before one leaves nothing stale.
__device__ __forceinline__ void prefetch(const void* from, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
