#include "report/analysis/aten_cost.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/names.h"
#include "report/io/text.h"

namespace respool::report {
namespace {

using Sizes = std::vector<double>;

constexpr double kMaxFlops = 1e24;  // more come only from a damaged file

double count_of(const Sizes& sizes, size_t without_last = 0) {
  return std::accumulate(sizes.begin(), sizes.end() - static_cast<ptrdiff_t>(std::min(without_last, sizes.size())), 1.0,
                         std::multiplies<>());
}

double matmul_flops(const Sizes& a, const Sizes& b) {
  if (a.empty() || b.empty()) return 0;
  const double rows = a.size() > 1 ? a[a.size() - 2] : 1;
  double batches = 1;
  for (size_t axis = 3; axis <= std::max(a.size(), b.size()); ++axis) {
    const double size = axis <= a.size() ? a[a.size() - axis] : 1;
    batches *= size == 1 && axis <= b.size() ? b[b.size() - axis] : size;
  }
  return 2 * batches * rows * a.back() * (b.size() > 1 ? b.back() : 1);
}

// The backward pass takes a gradient first. It computes the scores again, and then four gradients.
double attention_flops(const std::vector<Operand>& inputs, bool is_backward) {
  const size_t first = is_backward ? 1 : 0;
  if (inputs.size() < first + 3) return 0;
  const Sizes& query = inputs[first].sizes;
  const Sizes& key = inputs[first + 1].sizes;
  const Sizes& value = inputs[first + 2].sizes;
  if (query.empty() || key.size() < 2 || value.empty()) return 0;
  const double depth = is_backward ? 3 * query.back() + 2 * value.back() : query.back() + value.back();
  return 2 * count_of(query, 1) * key[key.size() - 2] * depth;
}

// True if an axis doubles and grows by more than padding explains, as under the stride of a transposed convolution.
bool is_upsampled(const Sizes& input, const Sizes& weight, const Sizes& result) {
  for (size_t axis = 1; axis + 2 <= weight.size() && axis <= input.size(); ++axis) {
    const double size = input[input.size() - axis];
    if (result[result.size() - axis] >= size + std::max(size - 1, weight[weight.size() - axis])) return true;
  }
  return false;
}

double unchecked_flops(std::string_view name, const std::vector<Operand>& inputs, const Sizes& result) {
  if (inputs.size() < 2) return 0;
  const Sizes& a = inputs[0].sizes;
  const Sizes& b = inputs[1].sizes;
  if (is_one_of(name, {"mm", "bmm", "matmul", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"})) return matmul_flops(a, b);
  if (name == "linear") return 2 * count_of(a, 1) * count_of(b);
  if (is_one_of(name, {"conv1d", "conv2d", "conv3d", "convolution", "_convolution", "cudnn_convolution"}) ||
      name.starts_with("conv_transpose")) {
    if (b.size() < 3 || b[0] == 0 || result.size() + 1 < b.size()) return 0;
    // A transposed convolution's weight starts with the channels of its input.
    const bool transposed = name.starts_with("conv_transpose") || result[result.size() + 1 - b.size()] != b[0] ||
                            (name.ends_with("convolution") && is_upsampled(a, b, result));
    return convolution_flops(transposed ? a : result, b);
  }
  if (inputs.size() < 3) return 0;
  const Sizes& c = inputs[2].sizes;
  if (is_one_of(name, {"addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addbmm_", "addmv", "addmv_",
                       "_addmm_activation"}))
    return matmul_flops(b, c);
  if (has_any(name, {"scaled_dot_product"})) return attention_flops(inputs, name.ends_with("_backward"));
  return 0;
}

std::string_view without_aten(std::string_view name) { return name.starts_with("aten::") ? name.substr(6) : name; }

}  // namespace

std::string shapes_text(const std::vector<Operand>& operands) {
  static const std::map<std::string, std::string> kShort = {
      {"float", "f32"}, {"double", "f64"},     {"half", "f16"},        {"bfloat16", "bf16"},
      {"long", "i64"},  {"long int", "i64"},   {"int", "i32"},         {"byte", "u8"},
      {"char", "i8"},   {"signed char", "i8"}, {"unsigned char", "u8"}};
  std::string text;
  for (const Operand& operand : operands) {
    const std::string type = lowered(operand.type.starts_with("c10::") ? operand.type.substr(5) : operand.type);
    const auto found = kShort.find(type);
    text += fmt::format("{}{}[{}]", text.empty() ? "" : " ", found == kShort.end() ? type : found->second,
                        fmt::join(operand.sizes, ","));
  }
  return text;
}

double convolution_flops(const Sizes& result, const Sizes& weight) {
  const double flops = weight.empty() || weight[0] == 0 ? 0 : 2 * count_of(result) * count_of(weight) / weight[0];
  return flops > 0 && flops < kMaxFlops ? flops : 0;
}

double aten_flops(std::string_view name, const std::vector<Operand>& inputs, const std::vector<double>& result) {
  const double flops = unchecked_flops(without_aten(name), inputs, result);
  return flops > 0 && flops < kMaxFlops ? flops : 0;
}

double aten_bytes(std::string_view name, const std::vector<Operand>& inputs, const std::vector<Operand>& results) {
  const auto sum = [](double bytes, const Operand& operand) { return bytes + operand.bytes; };
  const double read = std::accumulate(inputs.begin(), inputs.end(), 0.0, sum);
  const double written = std::accumulate(results.begin(), results.end(), 0.0, sum);
  const double first = inputs.empty() ? 0 : inputs[0].bytes;
  name = without_aten(name);
  if (is_one_of(name, {"embedding", "index_select", "index", "gather", "take"})) return read - first + 2 * written;
  if (is_one_of(name, {"index_copy_", "index_put_", "index_add_", "scatter_"})) return 2 * (read - first);
  const bool ignores_first =
      is_one_of(name, {"copy_", "fill_", "zero_"}) || name.ends_with("_like") || name.starts_with("new_");
  return read + written - (ignores_first ? first : 0);
}

bool does_no_work(std::string_view name) {
  return is_one_of(without_aten(name), {"view", "t", "transpose", "permute", "expand", "slice", "select", "unsqueeze",
                                        "squeeze", "as_strided", "alias", "detach", "empty", "empty_like",
                                        "empty_strided", "_unsafe_view", "lift_fresh", "detach_"});
}

}  // namespace respool::report
