// Adds a 16 x 16 by 16 x 8 product to a warp's sums. It needs compute capability 8.0.
template <typename T>
__device__ __forceinline__ void mma(float* sums, const unsigned (&a)[4], const unsigned* b) {
#define RESPOOL_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (T::IS_BF16) {
    RESPOOL_MMA("bf16");
  } else {
    RESPOOL_MMA("f16");
  }
}
