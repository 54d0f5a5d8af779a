#include "kernels/space.h"

#include <algorithm>
#include <numeric>

namespace respool {
namespace {

template <typename Sequence>
auto at(Sequence& sequence, size_t index) {
  return sequence.begin() + static_cast<std::ptrdiff_t>(index);
}

// The dimensions that are longer than 1, by falling stride.
std::vector<size_t> outermost_first(const Dims& sizes, const Dims& strides) {
  std::vector<size_t> order;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != 1) order.push_back(d);
  }
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return strides[a] > strides[b]; });
  return order;
}

// True if, counted modulo `period`, the elements of the two accesses fall into separate intervals.
bool interleaved(const Dims& a_sizes, const Access& a, const Dims& b_sizes, const Access& b, int64_t period) {
  const auto width = [period](const Dims& sizes, const Access& access) {
    int64_t reach = 1;
    for (size_t d = 0; d < sizes.size(); ++d) reach += (sizes[d] - 1) * (access.strides[d] % period);
    return reach;
  };
  const int64_t gap = ((b.offset - a.offset) % period + period) % period;
  return width(a_sizes, a) <= gap && gap + width(b_sizes, b) <= period;
}

}  // namespace

void permute(Kernel& kernel, const std::vector<size_t>& order) {
  const auto pick = [&](Dims& dims) {
    Dims picked;
    for (size_t d : order) picked.push_back(dims[d]);
    dims = std::move(picked);
  };
  pick(kernel.sizes);
  kernel.for_each_access([&](Access& access) { pick(access.strides); });
}

void simplify(Kernel& kernel) {
  if (kernel.stores.empty()) return;
  // A reduction's stores stand still along its row, so the row sorts last.
  permute(kernel, outermost_first(kernel.sizes, kernel.stores[0].access.strides));
  join_dims(kernel, kernel.outer_rank(), kernel.sizes.size());
  join_dims(kernel, 0, kernel.outer_rank());
}

void join_dims(Kernel& kernel, size_t begin, size_t end) {
  for (size_t d = end; d-- > begin + 1;) {
    bool joins = true;
    kernel.for_each_access(
        [&](Access& access) { joins &= access.strides[d - 1] == access.strides[d] * kernel.sizes[d]; });
    if (!joins) continue;
    kernel.sizes[d] *= kernel.sizes[d - 1];
    kernel.sizes.erase(at(kernel.sizes, d - 1));
    kernel.for_each_access([&](Access& access) { access.strides.erase(at(access.strides, d - 1)); });
  }
}

void split(Kernel& kernel, size_t dim, int64_t inner) {
  kernel.sizes.insert(at(kernel.sizes, dim), kernel.sizes[dim] / inner);
  kernel.sizes[dim + 1] = inner;
  kernel.for_each_access(
      [&](Access& access) { access.strides.insert(at(access.strides, dim), access.strides[dim] * inner); });
}

bool align_to_matrix(Kernel& kernel, const Access& access, int64_t rows, int64_t row_stride) {
  const int64_t columns = kernel.numel() / rows;
  if (columns < 2 || columns * rows != kernel.numel()) return false;
  permute(kernel, outermost_first(kernel.sizes, access.strides));
  size_t d = kernel.sizes.size();
  for (int64_t inner = 1; inner < columns; inner *= kernel.sizes[d]) {
    if (access.strides[--d] != inner || columns % inner != 0) return false;
    if (inner * kernel.sizes[d] <= columns) continue;
    if (kernel.sizes[d] % (columns / inner) != 0) return false;
    split(kernel, d++, columns / inner);
  }
  for (int64_t stride = row_stride; d-- > 0; stride *= kernel.sizes[d]) {
    if (access.strides[d] != stride) return false;
  }
  return true;
}

size_t leading_rank(const Dims& sizes, int64_t count) {
  size_t rank = 0;
  for (int64_t covered = 1; covered < count;) covered *= sizes[rank++];
  return rank;
}

void narrow(Kernel& kernel, size_t dim, int64_t begin, int64_t end) {
  kernel.sizes[dim] = end - begin;
  kernel.for_each_access([&](Access& access) { access.offset += begin * access.strides[dim]; });
}

Access IndexMap::apply(const Access& access) const {
  Access moved{access.buffer, access.dtype, access.offset, Dims(target.size(), 0)};
  for (size_t d = 0; d < origin.size(); ++d) moved.offset += origin[d] * access.strides[d];
  for (size_t d = 0; d < target.size(); ++d) {
    if (target[d] >= 0) moved.strides[d] = step[d] * access.strides[target[d]];
  }
  return moved;
}

std::optional<IndexMap> locate(Kernel& consumer, const Access& load, const Dims& store_sizes, const Access& store) {
  if (load.dtype != store.dtype || load.offset < store.offset) return std::nullopt;
  if (!is_nested(store_sizes, store.strides)) return std::nullopt;
  const std::vector<size_t> order = outermost_first(store_sizes, store.strides);

  IndexMap map{Dims(store_sizes.size(), 0), {}, {}};
  int64_t rest = load.offset - store.offset;
  for (size_t p : order) {
    map.origin[p] = rest / store.strides[p];
    rest %= store.strides[p];
  }
  if (rest != 0) return std::nullopt;

  Dims highest = map.origin;
  while (map.target.size() < consumer.sizes.size()) {
    const size_t d = map.target.size();
    const int64_t size = consumer.sizes[d];
    const int64_t stride = load.strides[d];
    if (size == 1 || stride == 0) {
      map.target.push_back(-1);
      map.step.push_back(0);
      continue;
    }
    const auto along = std::find_if(order.begin(), order.end(), [&](size_t p) { return store.strides[p] <= stride; });
    if (along == order.end() || stride % store.strides[*along] != 0) return std::nullopt;
    const int64_t step = stride / store.strides[*along];
    const int64_t fits = (store_sizes[*along] + step - 1) / step;
    if (size > fits) {  // it runs on into the producer's next dimension
      if (fits < 2 || size % fits != 0) return std::nullopt;
      split(consumer, d, fits);
      continue;
    }
    highest[*along] += (size - 1) * step;
    map.target.push_back(static_cast<int>(*along));
    map.step.push_back(step);
  }
  for (size_t p : order) {
    if (highest[p] >= store_sizes[p]) return std::nullopt;
  }
  return map;
}

bool disjoint(const Dims& a_sizes, const Access& a, const Dims& b_sizes, const Access& b) {
  if (a.buffer != b.buffer) return true;
  const int a_item = size_of(a.dtype);
  const int b_item = size_of(b.dtype);
  if ((a.offset + extent(a_sizes, a.strides)) * a_item <= b.offset * b_item) return true;
  if ((b.offset + extent(b_sizes, b.strides)) * b_item <= a.offset * a_item) return true;
  if (a_item != b_item) return false;
  const auto separates = [&](int64_t period) { return period > 1 && interleaved(a_sizes, a, b_sizes, b, period); };
  return std::any_of(a.strides.begin(), a.strides.end(), separates) ||
         std::any_of(b.strides.begin(), b.strides.end(), separates);
}

bool are_independent(const Kernel& a, const Kernel& b) {
  if (a.matmul || b.matmul) return false;
  if (!b.stages.empty()) {
    return std::all_of(b.stages.begin(), b.stages.end(),
                       [&](const Kernel& stage) { return are_independent(stage, a); });
  }
  if (!a.stages.empty()) return are_independent(b, a);
  const std::vector<Touch> others = b.touches();
  for (const Touch& ours : a.touches()) {
    for (const Touch& theirs : others) {
      if ((ours.writes || theirs.writes) && !disjoint(a.sizes, ours.access, b.sizes, theirs.access)) return false;
    }
  }
  return true;
}

bool is_race_free(const Kernel& kernel) {
  const std::vector<Access> loads = kernel.loads();
  Dims stored = kernel.sizes;
  std::fill(at(stored, kernel.outer_rank()), stored.end(), 1);
  for (size_t i = 0; i < kernel.stores.size(); ++i) {
    const Access& written = kernel.stores[i].access;
    if (!is_nested(stored, written.strides)) return false;
    for (const Access& load : loads) {
      if (load != written && !disjoint(kernel.sizes, load, kernel.sizes, written)) return false;
    }
    for (size_t j = 0; j < i; ++j) {
      if (!disjoint(kernel.sizes, kernel.stores[j].access, kernel.sizes, written)) return false;
    }
  }
  return true;
}

bool is_dense_from(const Kernel& kernel, size_t first) {
  const std::vector<Touch> touches = kernel.touches();
  return std::all_of(touches.begin(), touches.end(), [&](const Touch& touch) {
    const Access& access = touch.access;
    return bytes_touched(kernel.sizes, access) < kernel.numel() * size_of(access.dtype) ||
           std::any_of(at(access.strides, first), access.strides.end(), [](int64_t stride) { return stride <= 2; });
  });
}

int64_t bytes_touched(const Dims& sizes, const Access& access) {
  int64_t bytes = size_of(access.dtype);
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (access.strides[d] != 0) bytes *= sizes[d];
  }
  return bytes;
}

}  // namespace respool
