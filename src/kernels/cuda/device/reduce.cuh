// Each rounding and each fused multiply-add is spelled out, as they are in the machine code of ATen's kernels.
struct State {
  float s0, s1, n;
};  // two statistics and a count
struct Sum {
  static constexpr bool kMoments = false;
  static __device__ State empty() { return {0, 0, 0}; }
  static __device__ State add(State a, float x) { return {__fadd_rn(a.s0, x), 0, 0}; }
  static __device__ State join(State a, State b) { return add(a, b.s0); }
};
struct SumOfSquares : Sum {
  static __device__ State add(State a, float x) { return {__fmaf_rn(x, x, a.s0), 0, 0}; }
};
struct Max : Sum {
  static __device__ State empty() { return {__uint_as_float(0xff800000u), 0, 0}; }
  static __device__ State add(State a, float x) { return {fmaxf(a.s0, x), 0, 0}; }
  static __device__ State join(State a, State b) { return add(a, b.s0); }
};
struct MaxOrNan : Max {
  static __device__ State add(State a, float x) { return {x > a.s0 || x != x ? x : a.s0, 0, 0}; }
  static __device__ State join(State a, State b) { return add(a, b.s0); }
};
struct LayerMoments : Sum {
  static constexpr bool kMoments = true;
  static __device__ State add(State a, float x) {
    const float n = a.n + 1, step = __fsub_rn(x, a.s0), mean = __fmaf_rn(step, 1 / n, a.s0);
    return {mean, __fmaf_rn(step, __fsub_rn(x, mean), a.s1), n};
  }
  static __device__ State join(State a, State b) {
    const float n = a.n + b.n, gap = __fsub_rn(a.s0, b.s0);
    if (n == 0) return empty();
    const float ours = __fmul_rn(a.n, 1 / n), theirs = __fmul_rn(b.n, 1 / n);
    return {__fmaf_rn(b.s0, theirs, __fmul_rn(ours, a.s0)),
            __fmaf_rn(ours, __fmul_rn(b.n, __fmul_rn(gap, gap)), __fadd_rn(a.s1, b.s1)), n};
  }
};
struct LerpMoments : LayerMoments {
  static __device__ State join(State a, State b) {
    State joined = LayerMoments::join(a, b);
    joined.s0 = b.n == 0 ? a.s0 : __fmaf_rn(__fsub_rn(a.s0, b.s0), __fmul_rn(a.n, 1 / joined.n), b.s0);
    return joined;
  }
};
struct GroupMoments : LayerMoments {
  static __device__ State add(State a, float x) {
    const float n = a.n + 1, step = __fsub_rn(x, a.s0), mean = __fadd_rn(a.s0, __fdiv_rn(step, n));
    return {mean, __fmaf_rn(step, __fsub_rn(x, mean), a.s1), n};
  }
  static __device__ State join(State a, State b) {
    if (a.n == 0) return b;
    if (b.n == 0) return a;
    const float n = a.n + b.n, gap = __fsub_rn(b.s0, a.s0), theirs = b.n / n;
    return {__fmaf_rn(gap, theirs, a.s0), __fmaf_rn(__fmul_rn(__fmul_rn(gap, gap), a.n), theirs, __fadd_rn(a.s1, b.s1)),
            n};
  }
};
template <typename Method, int N>
__device__ __forceinline__ State halve(State* states) {
  if constexpr (N == 1)
    return states[0];
  else {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) states[i] = Method::join(states[i], states[i + N / 2]);
    return halve<Method, N / 2>(states);
  }
}
// Counts are constants wherever the shape allows, which takes the reciprocals out of the moments.
// In a TEAM of less than a warp, each thread stands for several of ATen's.
template <typename Method, int LENGTH, int WIDTH, int HEIGHT, int VECTOR, int PARTS, int BUSY, int TEAM>
struct Reducer {
  static constexpr int kGroupTrip = WIDTH * VECTOR, kTrip = kGroupTrip * HEIGHT, kThreads = WIDTH * BUSY;
  static constexpr int kRoles = TEAM < 32 ? 32 / TEAM : 1;
  State parts[kRoles][PARTS];
  __device__ __forceinline__ Reducer() {
#pragma unroll
    for (int i = 0; i < kRoles * PARTS; ++i) parts[i / PARTS][i % PARTS] = Method::empty();
  }
  // Takes the next `count` elements, at most MOST.
  template <int MOST>
  __device__ __forceinline__ void add(const float* row, int count, int t) {
    if (t >= kThreads) return;
#pragma unroll
    for (int turn = 0; turn < (MOST + kTrip - 1) / kTrip * kRoles; ++turn) {
      const int trip = turn / kRoles, role = turn % kRoles, at = trip * kTrip + (role * TEAM + t) * VECTOR;
      if ((trip + 1) * kTrip > count && at >= count) return;
      const Pack<float, VECTOR> x = *(const Pack<float, VECTOR>*)(row + at);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        State& part = parts[role][(trip * VECTOR + i) % PARTS];
        part = Method::add(part, x.at[i]);
      }
    }
  }
  // Every thread of the row calls it, and gets the result.
  __device__ __forceinline__ State finish(int t) {
    State roles[kRoles];
#pragma unroll
    for (int role = 0; role < kRoles; ++role) {
      roles[role] = parts[role][0];
#pragma unroll
      for (int i = 1; i < PARTS; ++i) roles[role] = Method::join(roles[role], parts[role][i]);
      if (LENGTH % kTrip == 0) roles[role].n = LENGTH / kTrip * VECTOR;
    }
    State s = halve<Method, kRoles>(roles);
    const bool in_first_warp = t < 32 || (t < kThreads && t % WIDTH < 32);
    if constexpr (WIDTH > 32) {
      __shared__ float threads[kThreads];
      if (t < kThreads) threads[t] = s.s0;
      __syncthreads();
      if (in_first_warp) {
        State warps[WIDTH / 32];
#pragma unroll
        for (int i = 0; i < WIDTH / 32; ++i) warps[i] = {threads[t + 32 * i], 0, 0};
        s = halve<Method, WIDTH / 32>(warps);
      }
    }
    if (in_first_warp) s = join_threads(s);
    State groups[HEIGHT];
    if constexpr (TEAM <= 32) {
      groups[0] = {__shfl_sync(~0u, s.s0, 0, TEAM), Method::kMoments ? __shfl_sync(~0u, s.s1, 0, TEAM) : 0, 0};
      __syncwarp();
    } else {
      __shared__ Pack<float, 2> results[BUSY];
      if (t < kThreads && t % WIDTH == 0) results[t / WIDTH] = Pack<float, 2>{{s.s0, s.s1}};
      __syncthreads();
#pragma unroll
      for (int i = 0; i < BUSY; ++i) groups[i] = {results[i].at[0], results[i].at[1], 0};
    }
    return join_groups(groups);
  }
  // The result is that of the warp's first thread.
  static __device__ __forceinline__ State join_threads(State s) {
#pragma unroll
    for (int distance = (WIDTH < 32 ? WIDTH : 32) / kRoles / 2; distance > 0; distance /= 2) {
      State other = {__shfl_xor_sync(~0u, s.s0, distance), 0, s.n};
      if (Method::kMoments) other.s1 = __shfl_xor_sync(~0u, s.s1, distance);
      if (Method::kMoments && LENGTH % kGroupTrip != 0) other.n = __shfl_xor_sync(~0u, s.n, distance);
      s = Method::join(s, other);
    }
    return s;
  }
  static __device__ __forceinline__ State join_groups(State* groups) {
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i) {
      if (i >= BUSY) groups[i] = Method::empty();
      const int rest = LENGTH % kTrip - i * kGroupTrip;
      groups[i].n = LENGTH / kTrip * kGroupTrip + (rest < 0 ? 0 : rest < kGroupTrip ? rest : kGroupTrip);
    }
    return halve<Method, HEIGHT>(groups);
  }
};
