#include "kernels/cpu/reducer.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/cpu/math.h"

namespace respool {
namespace {

constexpr int64_t kRun = 16;  // vectors that are added one after another before their result moves up a level

constexpr int ceil_log2(int64_t count) {
  return count <= 2 ? 1 : static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1)));
}

template <int kWidth>
struct Lanes {
  std::array<float, kWidth> at{};

  void add(const float* values) {
    for (int i = 0; i < kWidth; ++i) at[i] += values[i];
  }
};

// Four vectors side by side, each summed in runs, and the runs' sums in runs again.
template <int kWidth>
float cascade_sum(const float* row, int64_t length) {
  constexpr int kStep = 4 * kWidth;
  std::array<Lanes<kStep>, 4> levels;
  const int64_t steps = length / kStep;
  for (int64_t done = 1; done <= steps; ++done) {
    levels[0].add(row + (done - 1) * kStep);
    int64_t rest = done;
    for (size_t level = 1; level < levels.size() && rest % kRun == 0; ++level, rest /= kRun) {
      levels[level].add(levels[level - 1].at.data());
      levels[level - 1] = {};
    }
  }
  for (size_t level = 1; level < levels.size(); ++level) levels[0].add(levels[level].at.data());

  Lanes<kWidth> lanes;
  std::copy_n(levels[0].at.begin(), kWidth, lanes.at.begin());
  int64_t at = steps * kStep;
  for (; at + kWidth <= length; at += kWidth) lanes.add(row + at);
  for (int first = kWidth; first < kStep; first += kWidth) lanes.add(levels[0].at.data() + first);
  float sum = 0;
  for (; at < length; ++at) sum += row[at];
  for (const float lane : lanes.at) sum += lane;
  return sum;
}

template <int kWidth>
struct Moments {
  int64_t count = 0;  // in each lane
  std::array<float, kWidth> mean{};
  std::array<float, kWidth> squares{};

  void add(const float* values) {
    const float share = 1 / static_cast<float>(++count);
    for (int i = 0; i < kWidth; ++i) {
      const float step = values[i] - mean[i];
      mean[i] = std::fma(share, step, mean[i]);
      squares[i] = std::fma(step, values[i] - mean[i], squares[i]);
    }
  }

  void join(const Moments& other) {
    const auto before = static_cast<float>(count);
    count += other.count;
    const float share = count == 0 ? 0 : static_cast<float>(other.count) / static_cast<float>(count);
    for (int i = 0; i < kWidth; ++i) {
      const float gap = other.mean[i] - mean[i];
      mean[i] += share * gap;
      squares[i] = std::fma(gap * before, share * gap, squares[i] + other.squares[i]);
    }
  }
};

// Welford's method within each run of vectors. Runs are joined in pairs, and at last the lanes one by one.
// The row is whole vectors.
template <int kWidth>
std::array<float, 2> cascade_moments(const float* row, int64_t length) {
  const int64_t vectors = length / kWidth;
  const int64_t runs = (vectors + kRun - 1) / kRun;
  const int depth = ceil_log2(runs);
  std::array<Moments<kWidth>, ceil_log2(kLongestCpuRow / kRun / kWidth)> levels;
  for (int64_t done = 1; done <= runs; ++done) {
    Moments<kWidth> run;
    for (int64_t v = (done - 1) * kRun; v < std::min(vectors, done * kRun); ++v) run.add(row + v * kWidth);
    levels[0].join(run);
    for (int level = 1; level < depth && done % (int64_t{1} << level) == 0; ++level) {
      levels[level].join(levels[level - 1]);
      levels[level - 1] = {};
    }
  }
  for (int level = 1; level < depth; ++level) levels[0].join(levels[level]);

  float count = 0;
  float mean = 0;
  float squares = 0;
  for (int i = 0; i < kWidth; ++i) {
    const float share = static_cast<float>(vectors) / (count + static_cast<float>(vectors));
    const float gap = levels[0].mean[i] - mean;
    mean = std::fma(share, gap, mean);
    squares += std::fma(gap * gap * share, count, levels[0].squares[i]);
    count += static_cast<float>(vectors);
  }
  return {mean, squares};
}

template <int kWidth>
std::array<float, 2> reduce(const Reduction& reduction, const float* row) {
  if (reduction.method == Reduction::Method::CascadeSum) return {cascade_sum<kWidth>(row, reduction.length), 0};
  return cascade_moments<kWidth>(row, reduction.length);
}

}  // namespace

RESPOOL_VECTORISED std::array<float, 2> reduce_on_cpu(const Reduction& reduction, const float* row) {
  if (reduction.width == 16) return reduce<16>(reduction, row);
  return reduction.width == 8 ? reduce<8>(reduction, row) : reduce<4>(reduction, row);
}

}  // namespace respool
