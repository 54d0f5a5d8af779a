#include "report/aten_cost.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "report/words.h"
#include "tape/names.h"

namespace respool::report {
namespace {

using Sizes = std::vector<double>;

double count_of(const Sizes& sizes, size_t without_last = 0) {
  return std::accumulate(sizes.begin(), sizes.end() - static_cast<ptrdiff_t>(std::min(without_last, sizes.size())), 1.0,
                         std::multiplies<>());
}

double matmul_flops(const Sizes& a, const Sizes& b) {
  if (a.empty() || b.empty()) return 0;
  const double rows = a.size() > 1 ? a[a.size() - 2] : 1;
  return 2 * std::max(count_of(a, 2), count_of(b, 2)) * rows * a.back() * (b.size() > 1 ? b.back() : 1);
}

double unchecked_flops(std::string_view name, const std::vector<Operand>& inputs, const Sizes& result) {
  if (inputs.size() < 2) return 0;
  const Sizes& a = inputs[0].sizes;
  const Sizes& b = inputs[1].sizes;
  if (is_one_of(name, {"mm", "bmm", "matmul", "mv", "dot"})) return matmul_flops(a, b);
  if (name == "linear") return 2 * count_of(a, 1) * count_of(b);
  if (is_one_of(name, {"conv1d", "conv2d", "conv3d", "convolution", "_convolution", "cudnn_convolution"}) ||
      name.starts_with("conv_transpose")) {
    if (b.size() < 3 || b[0] == 0 || result.size() + 1 < b.size()) return 0;
    // A transposed convolution's weight starts with the channels of its input.
    const bool transposed = name.starts_with("conv_transpose") || result[result.size() + 1 - b.size()] != b[0];
    return 2 * count_of(transposed ? a : result) * count_of(b) / b[0];
  }
  if (inputs.size() < 3) return 0;
  const Sizes& c = inputs[2].sizes;
  if (is_one_of(name, {"addmm", "baddbmm", "addmv", "_addmm_activation"})) return matmul_flops(b, c);
  if (has_any(name, {"scaled_dot_product"}) && !a.empty() && b.size() > 1 && !c.empty()) {
    return 2 * count_of(a, 1) * b[b.size() - 2] * (a.back() + c.back());
  }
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

double aten_flops(std::string_view name, const std::vector<Operand>& inputs, const std::vector<double>& result) {
  const double flops = unchecked_flops(without_aten(name), inputs, result);
  return flops > 0 && flops < 1e24 ? flops : 0;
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
