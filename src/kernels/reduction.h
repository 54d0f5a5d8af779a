#pragma once

#include <cstdint>
#include <optional>

namespace respool {

inline constexpr int kWarp = 32;  // threads

// What decides how a GPU runs a kernel over rows.
struct Gpu {
  int architecture = 0;  // 90 for compute capability 9.0
  int shared_bytes = 0;  // the most that a block can have

  bool has_clusters() const { return architecture >= 90; }
  bool has_bulk_prefetch() const { return architecture >= 90; }
};

// How a row of floats is reduced. Floating-point sums depend on their order, so each method is one of ATen's.
struct Reduction {
  // The moments have two statistics: the mean, and the sum of squared deviations from it.
  enum class Method : uint8_t {
    None,
    Sum,
    SumOfSquares,
    Max,  // of the values that are not NaN
    MaxOrNan,
    LayerMoments,  // Welford's, with reciprocals
    LerpMoments,   // likewise, but two means are joined by interpolation
    GroupMoments,  // Welford's, with divisions
    // From here on, the CPU's. They run in vectors of `width` lanes.
    CascadeSum,
    CascadeMoments,
  };
  Method method = Method::None;
  int64_t length = 0;

  // On CUDA, `height` groups of `width` threads take `vector` neighbouring elements each in turn, and add them to
  // their `accumulators` in turn. Then a thread joins those from first to last, a group joins its threads by
  // halving, and the groups are joined by halving.
  int width = 1;
  int height = 1;
  int vector = 1;
  int accumulators = 1;

  Gpu gpu;  // that runs it, which has no bearing on the order

  explicit operator bool() const { return method != Method::None; }
  bool is_for_cpu() const { return method >= Method::CascadeSum; }
  // The groups that get any element.
  int busy_groups() const;
};

// The longest row that stages share within one block, which keeps it in shared memory.
inline constexpr int64_t kLongestSharedRow = 8192;

// The orders of ATen's CUDA kernels, for dense rows that start at multiples of 16 bytes. Nothing for a shape whose
// order a Reduction cannot describe.
std::optional<Reduction> cuda_sum_order(int64_t rows, int64_t length, int item_size);
std::optional<Reduction> cuda_softmax_order(Reduction::Method method, int64_t length);
Reduction cuda_max_order(int64_t length);  // which may be any
Reduction cuda_layer_norm_order(int64_t length, Reduction::Method method = Reduction::Method::LayerMoments);
std::optional<Reduction> cuda_rms_norm_order(int64_t length);
Reduction cuda_group_norm_order(int64_t length, int vector = 1);  // `vector` counts only if it divides the length

}  // namespace respool
