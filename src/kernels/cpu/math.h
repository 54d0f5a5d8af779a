#pragma once

#include "kernels/kernel.h"

// Compiles a function for AVX-512, for AVX2 with FMA, and plainly. The loader picks one for the processor.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define RESPOOL_VECTORISED \
  __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), optimize("O3")))
#elif defined(__x86_64__) && !defined(__clang__)
#define RESPOOL_VECTORISED __attribute__((flatten, target_clones("avx512f", "fma", "default"), optimize("O3")))
#else
#define RESPOOL_VECTORISED
#endif

// The loops over one tile.
namespace respool {

// A node other than a Load or a Constant, given its operands' tiles and the first one's type.
void evaluate(const Node& node, DType operand_type, void* out, const std::array<const void*, 3>& in, int64_t count);

void copy_strided(DType dtype, void* to, int64_t to_stride, const void* from, int64_t from_stride, int64_t count);

}  // namespace respool
