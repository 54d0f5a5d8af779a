#include "report/readers/traced_cost.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/names.h"
#include "report/io/text.h"

namespace respool::report {
namespace {

// The runs of letters and digits.
std::vector<std::string_view> words_in(std::string_view text) {
  const auto is_part = [](unsigned char symbol) { return std::isalnum(symbol) != 0; };
  std::vector<std::string_view> words;
  for (auto at = text.begin(); (at = std::find_if(at, text.end(), is_part)) != text.end();) {
    const auto end = std::find_if_not(at, text.end(), is_part);
    words.emplace_back(at, end);
    at = end;
  }
  return words;
}

// A list with one number stands for all the axes.
std::optional<double> along_axis(std::string_view list, size_t axis) {
  const std::vector<std::string_view> items = words_in(list);
  if (items.size() == 1) axis = 0;
  int64_t number = 0;
  if (axis >= items.size() || std::from_chars(items[axis].begin(), items[axis].end(), number).ec != std::errc()) {
    return std::nullopt;
  }
  return static_cast<double>(number);
}

std::optional<double> forward_flops(std::string_view op, std::vector<double> sizes, const std::vector<double>& weight,
                                    const std::vector<std::string_view>& values) {
  constexpr size_t kStride = 3, kPadding = 4, kDilation = 5, kTransposed = 6;
  if (op.starts_with("aten::conv_transpose")) return convolution_flops(sizes, weight);
  const bool is_general = has_any(op, {"convolution"});
  if (values.size() <= kTransposed) return std::nullopt;
  if (is_general && values[kTransposed] == "True") return convolution_flops(sizes, weight);
  const size_t axes = weight.size() - 2;
  const size_t first = sizes.size() - axes;
  sizes[first - 1] = weight[0];
  for (size_t axis = 0; axis < axes; ++axis) {
    const auto stride = along_axis(values[kStride], axis);
    const auto padding = along_axis(values[kPadding], axis);
    const auto dilation = along_axis(values[kDilation], axis);
    if (!stride || !padding || !dilation || *stride < 1) return std::nullopt;
    double& size = sizes[first + axis];
    size = std::max(std::floor((size + 2 * *padding - *dilation * (weight[2 + axis] - 1) - 1) / *stride) + 1, 0.0);
  }
  return convolution_flops(sizes, weight);
}

// The gradients of the input and of the weight each cost as much as the forward pass.
std::optional<double> backward_flops(const std::vector<Operand>& tensors, const std::vector<std::string_view>& values) {
  constexpr size_t kTransposed = 7, kWanted = 10;
  const std::vector<std::string_view> wanted = words_in(values.size() > kWanted ? values[kWanted] : "");
  if (wanted.size() != 3) return std::nullopt;
  return ((wanted[0] == "True") + (wanted[1] == "True")) *
         convolution_flops(tensors[values[kTransposed] == "True" ? 1 : 0].sizes, tensors[2].sizes);
}

Flops traced_convolution(std::string_view op, const std::vector<Operand>& tensors,
                         const std::vector<std::string_view>& values) {
  const bool is_backward = op == "aten::convolution_backward";
  const size_t weight = is_backward ? 2 : 1;
  if (tensors.size() <= weight || tensors[weight].sizes.size() < 3 ||
      tensors[0].sizes.size() + 1 < tensors[weight].sizes.size()) {
    return {0, UnknownFlops::Shapes};
  }
  const auto flops =
      is_backward ? backward_flops(tensors, values) : forward_flops(op, tensors[0].sizes, tensors[1].sizes, values);
  return flops ? Flops{*flops} : Flops{0, UnknownFlops::Arguments};
}

}  // namespace

bool is_convolution(std::string_view op) {
  return op.starts_with("aten::conv_transpose") ||
         is_one_of(op, {"aten::conv1d", "aten::conv2d", "aten::conv3d", "aten::convolution", "aten::_convolution",
                        "aten::convolution_backward"});
}

bool suggests_flops(std::string_view name) {
  // Inductor names an elementwise kernel after the ops around it too.
  if (has_any(name, {"triton_poi_", "triton_red_", "triton_per_", "reorder", "flatten", "pack_", "prepack"})) {
    return false;
  }
  return has_any(name, {"gemm", "gemv", "nvjet", "fmha", "flash_fwd", "flash_bwd", "triton_tem_"}) ||
         std::ranges::any_of(words_in(name), [](std::string_view word) {
           return is_one_of(
               word, {"mm", "bmm", "addmm", "addbmm", "baddbmm", "mv", "addmv", "matmul", "linear", "qlinear", "conv",
                      "conv1d", "conv2d", "conv3d", "convolution", "attention", "attn", "rnn"});
         });
}

Flops traced_flops(std::string_view op, const std::vector<Operand>& tensors,
                   const std::vector<std::string_view>& values) {
  if (is_convolution(op)) return traced_convolution(op, tensors, values);
  if (const double count = aten_flops(op, tensors, {}); count > 0) return {count};
  const auto is_empty = [](const Operand& tensor) { return std::ranges::count(tensor.sizes, 0) > 0; };
  if (!suggests_flops(op)) return {};
  if (tensors.empty() || tensors[0].sizes.empty()) return {0, UnknownFlops::Shapes};
  if (is_empty(tensors[0]) || (tensors.size() > 1 && is_empty(tensors[1]))) return {};
  return {0, values.empty() && has_any(op, {"conv"}) ? UnknownFlops::Arguments : UnknownFlops::Formula};
}

}  // namespace respool::report
