// Several copies in one launch. A block moves 16 KiB of one of them.
struct Copies {
  struct {
    char* to;
    const char* from;
    unsigned bytes, end_block;
  } at[32];
};
template <typename Word>
__device__ __forceinline__ void copy_words(char* to, const char* from, unsigned bytes) {
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < bytes / sizeof(Word); i += 256) ((Word*)to)[i] = ((const Word*)from)[i];
}
extern "C" __global__ void __launch_bounds__(256) respool_fused(const __grid_constant__ Copies copies) {
  unsigned own = 0, first_block = 0;
  while (blockIdx.x >= copies.at[own].end_block) first_block = copies.at[own++].end_block;
  const unsigned start = (blockIdx.x - first_block) << 14, bytes = min(copies.at[own].bytes - start, 1u << 14);
  char* const to = copies.at[own].to + start;
  const char* const from = copies.at[own].from + start;
  const unsigned in_words = ((unsigned long long)to | (unsigned long long)from) % 16 == 0 ? bytes / 16 * 16 : 0;
  copy_words<uint4>(to, from, in_words);
  copy_words<char>(to + in_words, from + in_words, bytes - in_words);
}
