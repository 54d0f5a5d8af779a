#include "kernels/stages.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "kernels/space.h"

namespace respool {
namespace {

Dims front_of(const Dims& dims, size_t count) { return {dims.begin(), dims.begin() + static_cast<ptrdiff_t>(count)}; }
Dims back_of(const Dims& dims, size_t from) { return {dims.begin() + static_cast<ptrdiff_t>(from), dims.end()}; }

// The rows that one step along each dimension skips, and the count of all.
void add_row_steps(const Dims& outer, std::set<int64_t>& steps) {
  steps.insert(product(outer));
  for (int64_t step : contiguous_strides(outer)) steps.insert(step);
}

// Splits a kernel's first dimensions, which count the same rows more coarsely, into `outer`.
void refine(Kernel& kernel, const Dims& outer) {
  for (size_t d = 0; d < outer.size(); ++d) {
    if (kernel.sizes[d] != outer[d]) split(kernel, d, kernel.sizes[d] / outer[d]);
  }
}

// Moves to the front the dimensions along which `kernel` goes from one of `other`'s rows to another, in their order.
// Returns how many they are. Its access number `ours` must lie within `theirs`.
std::optional<size_t> find_rows(Kernel& kernel, size_t ours, const Kernel& other, const Access& theirs, size_t rank) {
  Dims reached = other.sizes;
  for (size_t d = rank; d < reached.size(); ++d) {
    if (theirs.strides[d] == 0) reached[d] = 1;
  }
  std::vector<Access*> accesses;
  kernel.for_each_access([&](Access& access) { accesses.push_back(&access); });
  const auto map = locate(kernel, *accesses[ours], reached, theirs);
  if (!map) return std::nullopt;

  const Dims row_steps = contiguous_strides(front_of(other.sizes, rank));
  const auto rows_skipped = [&](size_t d) {
    const int target = map->target[d];
    return target >= 0 && static_cast<size_t>(target) < rank ? map->step[d] * row_steps[target] : 0;
  };
  std::vector<size_t> order(kernel.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return rows_skipped(a) > rows_skipped(b); });
  const auto count = static_cast<size_t>(std::count_if(order.begin(), order.end(), rows_skipped));
  int64_t rows = 1;
  for (size_t i = count; i-- > 0; rows *= kernel.sizes[order[i]]) {
    if (rows_skipped(order[i]) != rows || order[i] >= kernel.outer_rank()) return std::nullopt;
  }
  if (rows != product(front_of(other.sizes, rank))) return std::nullopt;
  if (kernel.reduction && count != kernel.outer_rank()) return std::nullopt;
  permute(kernel, order);
  return count;
}

// True if the two accesses meet, if at all, within one row.
bool is_row_local(const Dims& outer, const Kernel& a_stage, const Access& a, const Kernel& b_stage, const Access& b) {
  if (outer.empty() || disjoint(a_stage.sizes, a, b_stage.sizes, b)) return true;
  const size_t rank = outer.size();
  if (size_of(a.dtype) != size_of(b.dtype) || front_of(a.strides, rank) != front_of(b.strides, rank)) return false;
  if (a_stage.sizes == b_stage.sizes && a == b && is_nested(a_stage.sizes, a.strides)) return true;
  const auto end_of = [&](const Kernel& stage, const Access& access) {
    return access.offset + extent(back_of(stage.sizes, rank), back_of(access.strides, rank));
  };
  Dims sizes = outer;
  Dims strides = front_of(a.strides, rank);
  sizes.push_back(std::max(end_of(a_stage, a), end_of(b_stage, b)) - std::min(a.offset, b.offset));
  strides.push_back(1);
  return is_nested(sizes, strides);
}

bool keeps_rows_apart(const Kernel& staged, const Kernel& stage) {
  const std::vector<Touch> touches = stage.touches();
  for (const Kernel& other : staged.stages) {
    for (const Touch& theirs : other.touches()) {
      for (const Touch& ours : touches) {
        if ((ours.writes || theirs.writes) && !is_row_local(staged.sizes, other, theirs.access, stage, ours.access)) {
          return false;
        }
      }
    }
  }
  return true;
}

// `stage` counts the rows of `staged` with its first `rank` dimensions.
std::optional<Kernel> attach(Kernel staged, Kernel stage, size_t rank, bool at_front) {
  std::set<int64_t> steps;
  add_row_steps(staged.sizes, steps);
  add_row_steps(front_of(stage.sizes, rank), steps);
  staged.sizes.clear();
  for (auto step = steps.rbegin(); std::next(step) != steps.rend(); ++step) {
    if (*step % *std::next(step) != 0) return std::nullopt;
    staged.sizes.push_back(*step / *std::next(step));
  }
  for (Kernel& other : staged.stages) refine(other, staged.sizes);
  refine(stage, staged.sizes);
  join_dims(stage, staged.sizes.size(), stage.sizes.size());
  if (!keeps_rows_apart(staged, stage)) return std::nullopt;
  staged.add_ops(stage.ops);
  staged.stages.insert(at_front ? staged.stages.begin() : staged.stages.end(), std::move(stage));
  return staged;
}

}  // namespace

Kernel as_staged(Kernel reduction) {
  Kernel staged{front_of(reduction.sizes, reduction.outer_rank()), {}, {}, reduction.ops};
  staged.stages.push_back(std::move(reduction));
  return staged;
}

std::optional<Kernel> with_stage(const Kernel& staged, const Kernel& stage, bool at_front) {
  if (staged.sizes.empty()) {  // a single row holds everything
    return stage.reduction && stage.outer_rank() > 0 ? std::nullopt : attach(staged, stage, 0, at_front);
  }
  const std::vector<Touch> ours = stage.touches();
  for (const Kernel& other : staged.stages) {
    for (const Touch& theirs : other.touches()) {
      for (size_t i = 0; i < ours.size(); ++i) {
        if (ours[i].access.buffer != theirs.access.buffer) continue;
        Kernel aligned = stage;
        const std::optional<size_t> rank = find_rows(aligned, i, other, theirs.access, staged.sizes.size());
        if (!rank) continue;
        if (auto result = attach(staged, std::move(aligned), *rank, at_front)) return result;
      }
    }
  }
  return std::nullopt;
}

}  // namespace respool
