__device__ __forceinline__ void* shared_memory() {
  extern __shared__ Pack<float, 4> dynamic_shared[];
  return dynamic_shared;
}
// Copies of 16 bytes into shared memory, which need no registers while they are in flight.
__device__ __forceinline__ void start_copy(void* to, const void* from) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
// Another block's shared memory may be touched only once that block is known to run.
__device__ __forceinline__ void announce_block() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ __forceinline__ void wait_for_announced_blocks() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
// Counts the bytes that other blocks send into this one's shared memory. Unlike sync_cluster it needs no fence that
// waits for the device's memory.
struct Mailbox {
  unsigned long long barrier;
  __device__ __forceinline__ unsigned address() const { return __cvta_generic_to_shared(&barrier); }
  __device__ __forceinline__ void open() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(address())
                 : "memory");
  }
  __device__ __forceinline__ void expect(unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // To the block of that rank, at the place that `to` has in this one.
  __device__ __forceinline__ void send(Pack<float, 2> value, void* to, unsigned rank) {
    asm volatile(
        "{ .reg .b32 to, box; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 box, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%3, %4}, [box]; }" ::"r"(
            (unsigned)__cvta_generic_to_shared(to)),
        "r"(address()), "r"(rank), "f"(value.at[0]), "f"(value.at[1])
        : "memory");
  }
  __device__ __forceinline__ void wait() {
    asm volatile(
        "{ .reg .pred full; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 full, [%0], 0;"
        "@!full bra again; }" ::"r"(address())
        : "memory");
  }
};
