#include "engine/lower/matmuls.h"

#include <algorithm>

#include "engine/aten/aten_call.h"
#include "kernels/cuda/tiling.h"
#include "kernels/matmul.h"

namespace respool {
namespace {

// Rows are copied 16 bytes at a time.
bool has_aligned_rows(const View& view, const Tape& tape) {
  return view.strides[1] == 1 && view.sizes[1] % 8 == 0 && view.offset % 8 == 0 &&
         tape.buffers[view.buffer].alignment >= 16 &&
         (view.sizes[0] == 1 || (view.strides[0] % 8 == 0 && view.strides[0] >= view.sizes[1]));
}

}  // namespace

std::optional<Kernel> as_matmul(const Tape& tape, const Op& op) {
  const bool has_bias = op.name == "addmm";
  if ((!has_bias && op.name != "mm") || op.results[0].buffer < 0) return {};
  const AtenCall& call = aten_call(op);
  const View& result = op.results[0];
  const Device device = tape.buffers[result.buffer].device;
  const auto fits = [&](const View& view) {
    return view.dtype == result.dtype && view.numel() > 0 && tape.buffers[view.buffer].device == device;
  };
  if (!device.is_cuda() || !is_half(result.dtype) || call.holes.size() != 2U + has_bias ||
      !std::ranges::all_of(op.args, fits) || result.strides != contiguous_strides(result.sizes) ||
      result.numel() > INT32_MAX) {
    return {};
  }
  const auto tensor = [&](size_t position) { return op.args[call.holes[position].args[0]]; };
  const View input = tensor(has_bias ? 1 : 0);
  View weight = tensor(has_bias ? 2 : 1);
  std::ranges::reverse(weight.sizes);
  std::ranges::reverse(weight.strides);
  if (!is_small_matmul(result.sizes[0], result.sizes[1], input.sizes[1])) return {};
  if (!has_aligned_rows(input, tape) || !has_aligned_rows(weight, tape)) return {};
  if (!has_bias) return make_matmul(input, weight, std::nullopt, result);
  const View bias = tensor(0);
  const auto is_one = [&](size_t position) { return call.arguments[position].toScalar().equal(1); };
  if (bias.sizes != Dims{result.sizes[1]} || bias.strides[0] != 1 || tape.buffers[bias.buffer].alignment < 16 ||
      !is_one(3) || !is_one(4))
    return {};
  return make_matmul(input, weight, bias, result);
}

}  // namespace respool
