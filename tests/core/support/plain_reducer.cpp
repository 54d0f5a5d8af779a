#include "core/support/plain_reducer.h"

#include <cmath>
#include <vector>

namespace respool::testing {
namespace {

using Method = Reduction::Method;

struct State {
  float first;
  float second = 0;
  float count = 0;
};

State add(Method method, State a, float x) {
  if (method == Method::Sum) return {a.first + x};
  if (method == Method::SumOfSquares) return {std::fma(x, x, a.first)};
  if (method == Method::Max) return {std::fmax(a.first, x)};
  if (method == Method::MaxOrNan) return {x > a.first || std::isnan(x) ? x : a.first};
  const float count = a.count + 1;
  const float step = x - a.first;
  const float mean = method == Method::GroupMoments ? a.first + step / count : std::fma(step, 1 / count, a.first);
  return {mean, std::fma(step, x - mean, a.second), count};
}

State join(Method method, State a, State b) {
  if (method < Method::LayerMoments) return add(method >= Method::Max ? method : Method::Sum, a, b.first);
  const float count = a.count + b.count;
  const float gap = b.first - a.first;
  if (count == 0) return {0};
  if (method != Method::GroupMoments) {
    const float share = a.count * (1 / count);
    const float weighted = std::fma(b.first, b.count * (1 / count), share * a.first);
    const float interpolated = b.count == 0 ? a.first : std::fma(-gap, share, b.first);
    return {method == Method::LayerMoments ? weighted : interpolated,
            std::fma(share, gap * gap * b.count, a.second + b.second), count};
  }
  if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
  return {std::fma(gap, b.count / count, a.first), std::fma(gap * gap * a.count, b.count / count, a.second + b.second),
          count};
}

State halve(Method method, std::vector<State> states) {
  for (size_t half = states.size() / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) states[i] = join(method, states[i], states[i + half]);
  }
  return states[0];
}

}  // namespace

std::array<float, 2> reduce_plainly(const Reduction& r, const float* row) {
  const State empty{r.method == Method::Max || r.method == Method::MaxOrNan ? -INFINITY : 0};
  std::vector<State> groups;
  for (int64_t y = 0; y < r.height; ++y) {
    std::vector<State> threads;
    for (int64_t x = 0; x < r.width; ++x) {
      std::vector<State> parts(r.accumulators, empty);
      size_t taken = 0;
      for (int64_t at = (y * r.width + x) * r.vector; at < r.length; at += int64_t{r.width} * r.height * r.vector) {
        for (int i = 0; i < r.vector; ++i, ++taken) {
          parts[taken % parts.size()] = add(r.method, parts[taken % parts.size()], row[at + i]);
        }
      }
      for (size_t i = 1; i < parts.size(); ++i) parts[0] = join(r.method, parts[0], parts[i]);
      threads.push_back(parts[0]);
    }
    groups.push_back(halve(r.method, threads));
  }
  const State result = halve(r.method, groups);
  return {result.first, result.second};
}

}  // namespace respool::testing
