#include <torch/version.h>

#include <algorithm>
#include <limits>
#include <map>

#include "cuda/driver.h"
#include "engine/aten/tensors.h"
#include "engine/lower/formulas.h"
#include "kernels/cpu/reducer.h"
#include "kernels/value.h"

// An op over rows is a reduction into temporaries, and pointwise kernels that read those. The planner joins them again.
namespace respool {
namespace {

using enum Opcode;
using Method = Reduction::Method;

constexpr int kTorchVersion = TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR;
constexpr int64_t kLongestRow = 1 << 24;  // a float counts exactly up to here
constexpr int64_t kLongestForOneBlock = 1 << 17;

// A tensor whose last dimensions are a dense row.
struct Rows {
  Rows(const View& input, size_t row_rank) : view(input), per_row(input.sizes) {
    Operands::require(row_rank <= per_row.size() && math_type(view.dtype) == DType::F32);
    for (size_t d = per_row.size(); d-- > per_row.size() - row_rank; per_row[d] = 1) {
      Operands::require(per_row[d] == 1 || view.strides[d] == length);
      length *= per_row[d];
    }
    Operands::require(length > 1 && length <= kLongestRow && is_nested(view.sizes, view.strides));
  }

  View view;
  Dims per_row;  // the sizes of a statistic
  int64_t length = 1;
};

Value read(Operands& op, const View& view) { return {&op.kernel, op.kernel.cast(op.kernel.load(view), DType::F32)}; }

View reshaped(View view, const Dims& sizes) {
  const Dims dense = contiguous_strides(view.sizes);
  for (size_t d = 0; d < dense.size(); ++d) Operands::require(view.sizes[d] == 1 || view.strides[d] == dense[d]);
  Operands::require(view.numel() == product(sizes));
  view.sizes = sizes;
  view.strides = contiguous_strides(sizes);
  return view;
}

template <typename Element>
void write(Operands& op, const View& target, Element element) {
  op.next_kernel(target.sizes);
  op.kernel.store(target, element().node);
}

// One of the results after the first, which autograd would use.
template <typename Element>
void write_statistic(Operands& op, size_t result, const Rows& rows, Element element) {
  const std::vector<View>& results = op.op().results;
  if (result < results.size() && results[result].buffer >= 0)
    write(op, reshaped(results[result], rows.per_row), element);
}

template <size_t kStatistics, typename Element>
std::vector<View> reduce(Operands& op, const Rows& rows, std::optional<Reduction> order, Element element) {
  if (!order) throw NotLowerable{};
  if (op.on_cuda) {
    const cuda::Limits limits = cuda::limits(op.device().index);
    order->gpu = {limits.architecture, limits.shared_bytes};
  }
  std::vector<View> statistics(kStatistics);
  for (View& view : statistics) view = op.temporary(rows.per_row);
  op.next_kernel(rows.view.sizes);
  op.kernel.reduce(*order, element().node, statistics);
  return statistics;
}

template <size_t kStatistics>
std::vector<View> reduce(Operands& op, const Rows& rows, const std::optional<Reduction>& order) {
  return reduce<kStatistics>(op, rows, order, [&] { return read(op, rows.view); });
}

Reduction cpu_order(Operands& op, Method method, int64_t length) {
  Operands::require(length >= 16 && length <= kLongestCpuRow);
  return {method, length, kCpuVectorWidths[op.choose(kCpuVectorWidths.size()) % kCpuVectorWidths.size()]};
}

// How many dimensions an op runs over, which must be the last ones.
size_t summed_rank(const Operands& op) {
  const auto rank = std::ssize(op.view(0).sizes);
  const bool takes_dims = aten_call(op.op()).arguments.size() > 2;
  if (!takes_dims || op.is_none(1)) return rank;
  Operands::require(op.plain(1).isIntList() && rank > 0);
  const std::vector<int64_t> dims = op.plain(1).toIntVector();
  for (int64_t dim : dims) Operands::require((dim + rank) % rank >= rank - std::ssize(dims));
  return dims.empty() ? rank : dims.size();
}

template <bool kMean>
void sum(Operands& op) {
  const Rows rows(op.view(0), summed_rank(op));
  const View& x = rows.view;
  Operands::require(op.result().dtype == x.dtype || op.result().dtype == DType::F32);
  const int64_t count = product(rows.per_row);
  const std::optional<Reduction> order =
      op.on_cuda ? cuda_sum_order(count, rows.length, x.item_size) : cpu_order(op, Method::CascadeSum, rows.length);
  if (order && op.on_cuda) {
    // ATen shifts a row that is not aligned, and halves a tensor that 32 bits cannot index.
    for (size_t d = 0; d < x.sizes.size(); ++d)
      Operands::require(rows.per_row[d] == 1 || x.strides[d] % order->vector == 0);
    Operands::require(extent(x.sizes, x.strides) * x.item_size <= std::numeric_limits<int32_t>::max());
  }
  const View total = reduce<1>(op, rows, order)[0];
  write(op, reshaped(op.result(), rows.per_row), [&] {
    if (!kMean) return read(op, total);
    if (!op.on_cuda) return read(op, total) / static_cast<double>(rows.length);
    return read(op, total) * (static_cast<float>(count) / static_cast<float>(x.numel()));
  });
}

// Any order gives the same, so a long row is first reduced along its last dimension. Those are its producer's rows.
void largest(Operands& op) {
  Operands::require(op.on_cuda);
  View input = op.view(0);
  const size_t rank = summed_rank(op);
  if (rank > 1 && product({input.sizes.end() - static_cast<ptrdiff_t>(rank), input.sizes.end()}) > kLongestSharedRow) {
    const Rows lines(input, 1);
    input = reduce<1>(op, lines, cuda_max_order(lines.length))[0];
  }
  const Rows rows(input, rank);
  Operands::require(rows.length <= kLongestForOneBlock);
  const View found = reduce<1>(op, rows, cuda_max_order(rows.length))[0];
  write(op, reshaped(op.result(), rows.per_row), [&] { return read(op, found); });
}

Value inverse_deviation(Operands& op, const View& squares, const Rows& rows, Value eps) {
  const Value variance = read(op, squares) / static_cast<double>(rows.length) + eps;
  return op.on_cuda ? variance.apply(Rsqrt) : variance.number(1) / variance.apply(Sqrt);
}

// Writes the inverse deviation once a row, and to the result of that number.
View write_inverse_deviation(Operands& op, const View& squares, const Rows& rows, double eps, size_t result) {
  View inverse = op.temporary(rows.per_row);
  write(op, inverse, [&] { return inverse_deviation(op, squares, rows, read(op, squares).number(eps)); });
  write_statistic(op, result, rows, [&] { return read(op, inverse); });
  return inverse;
}

// Torch joins two means in another way from 2.16 on. This version's way is tried first.
Reduction choose_layer_norm_order(Operands& op, int64_t length) {
  const Reduction older = cuda_layer_norm_order(length);
  if (older.method != Method::LayerMoments) return older;
  const bool interpolates = (op.choose(2) == 0) == (kTorchVersion >= 216);
  return interpolates ? cuda_layer_norm_order(length, Method::LerpMoments) : older;
}

void layer_norm(Operands& op) {
  const Rows rows(op.view(0), op.plain(1).toListRef().size());
  const bool weighted = !op.is_none(2);
  const bool biased = !op.is_none(3);
  Operands::require(weighted || !biased);  // ATen fuses that addition for three elements in four
  const Reduction order =
      op.on_cuda ? choose_layer_norm_order(op, rows.length) : cpu_order(op, Method::CascadeMoments, rows.length);
  // On the CPU, the rounding of ATen's scalar tail loop shows in too few rows to be checked.
  Operands::require(op.on_cuda || rows.length % 16 == 0);
  const std::vector<View> moments = reduce<2>(op, rows, order);
  const View inverse = write_inverse_deviation(op, moments[1], rows, op.plain(4).toDouble(), 2);
  write_statistic(op, 1, rows, [&] { return read(op, moments[0]); });
  write(op, op.result(), [&] {
    const Value y = (read(op, rows.view) - read(op, moments[0])) * read(op, inverse);
    if (op.on_cuda && order.method != Method::GroupMoments && !biased) return weighted ? y * read(op, op.view(2)) : y;
    // The other kernels stand in a 1 and a 0, which turns -0 into 0.
    return y.apply(Fma, weighted ? read(op, op.view(2)) : y.number(1), biased ? read(op, op.view(3)) : y.number(0));
  });
}

void rms_norm(Operands& op) {
  const Rows rows(op.view(0), op.plain(1).toListRef().size());
  const View squares = reduce<1>(op, rows, cuda_rms_norm_order(rows.length))[0];
  const double eps = op.is_none(3) ? std::numeric_limits<float>::epsilon() : op.plain(3).toDouble();
  const View inverse = write_inverse_deviation(op, squares, rows, eps, 1);
  write(op, op.result(), [&] {
    const Value y = read(op, rows.view) * read(op, inverse);
    return op.is_none(2) ? y : y * read(op, op.view(2));
  });
}

struct GroupNormSpelling {
  bool keeps_float32;  // its statistics, from torch 2.13 on; they were rounded to the input's type
  bool reads_vectors;  // of 16 bytes, from 2.15 on
  bool fuses_shift;    // its multiplication and its addition, as the compiler does from compute capability 10.0 on
};

// The spelling of this version and this GPU is tried first.
GroupNormSpelling choose_group_norm_spelling(Operands& op) {
  Operands::require(op.on_cuda);
  constexpr int kChanges = kTorchVersion >= 215 ? 2 : kTorchVersion >= 213 ? 1 : 0;
  const int variant = op.choose(6);
  const int changes = (kChanges + variant / 2) % 3;
  return {changes >= 1, changes >= 2, (variant % 2 == 0) == (cuda::architecture(op.device().index) >= 100)};
}

void group_norm(Operands& op) {
  const int64_t groups = op.plain(6).toInt();
  const Dims sizes = {op.plain(3).toInt(), groups, op.plain(4).toInt() / groups, op.plain(5).toInt()};
  Operands::require(sizes[3] > 1);
  const Rows rows(reshaped(op.view(0), sizes), 2);
  const GroupNormSpelling spelling = choose_group_norm_spelling(op);
  const DType kept = spelling.keeps_float32 ? DType::F32 : rows.view.dtype;
  const int vector = spelling.reads_vectors ? 16 / rows.view.item_size : 1;
  const std::vector<View> moments = reduce<2>(op, rows, cuda_group_norm_order(rows.length, vector));
  const auto mean = [&] { return read(op, moments[0]).through(kept); };
  const auto inverse = [&] {
    const Value eps = read(op, moments[1]).number(op.plain(7).toDouble()).through(rows.view.dtype);
    return inverse_deviation(op, moments[1], rows, eps).through(kept);
  };
  const auto channel = [&](size_t position) { return read(op, reshaped(op.view(position), {groups, sizes[2], 1})); };
  write_statistic(op, 1, rows, mean);
  write_statistic(op, 2, rows, inverse);
  write(op, reshaped(op.result(), sizes), [&] {
    const Value x = read(op, rows.view);
    if (op.is_none(1) && op.is_none(2)) return (x - mean()) * inverse();
    const Value scale = op.is_none(1) ? inverse() : inverse() * channel(1);
    const Value bias = op.is_none(2) ? x.number(0) : channel(2);
    return scale.apply(Fma, x,
                       spelling.fuses_shift ? scale.apply(Neg).apply(Fma, mean(), bias) : bias - scale * mean());
  });
}

template <bool kLog>
void softmax(Operands& op) {
  const auto rank = std::ssize(op.view(0).sizes);
  Operands::require(rank > 0 && (op.plain(1).toInt() + rank) % rank == rank - 1);
  const Rows rows(op.view(0), 1);
  const View largest = reduce<1>(op, rows, cuda_softmax_order(Method::Max, rows.length))[0];
  const auto shifted = [&] { return read(op, rows.view) - read(op, largest); };
  const View total =
      reduce<1>(op, rows, cuda_softmax_order(Method::Sum, rows.length), [&] { return shifted().apply(Exp); })[0];
  write(op, op.result(),
        [&] { return kLog ? shifted() - read(op, total).apply(Log) : shifted().apply(Exp) / read(op, total); });
}

}  // namespace

const Formula* find_row_formula(std::string_view name) {
  using enum Formula::Kind;
  static const std::map<std::string_view, Formula> formulas = {
      {"sum", {Whole, nullptr, sum<false>}},
      {"mean", {Whole, nullptr, sum<true>}},
      {"amax", {Moves, nullptr, largest}},
      {"native_layer_norm", {Whole, nullptr, layer_norm}},
      {"_fused_rms_norm", {Whole, nullptr, rms_norm}},
      {"native_group_norm", {Whole, nullptr, group_norm}},
      {"_softmax", {Whole, nullptr, softmax<false>}},
      {"_log_softmax", {Whole, nullptr, softmax<true>}},
  };
  const auto found = formulas.find(name);
  return found == formulas.end() ? nullptr : &found->second;
}

}  // namespace respool
