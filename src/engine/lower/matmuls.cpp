#include "engine/lower/matmuls.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "cuda/blas.h"
#include "engine/aten/aten_call.h"
#include "engine/aten/tensors.h"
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
  if (!has_aligned_rows(input, tape) || !has_aligned_rows(weight, tape)) return {};
  if (!has_bias) return make_matmul(input, weight, std::nullopt, result);
  const View bias = tensor(0);
  const auto is_one = [&](size_t position) { return call.arguments[position].toScalar().equal(1); };
  if (bias.sizes != Dims{result.sizes[1]} || bias.strides[0] != 1 || tape.buffers[bias.buffer].alignment < 16 ||
      !is_one(3) || !is_one(4))
    return {};
  return make_matmul(input, weight, bias, result);
}

std::vector<Alternative> blas_alternatives(const Op& op, const Kernel& matmul, Device device) {
  constexpr int kAlgorithms = 8;
  const std::vector<Access> bias = matmul.stages[0].loads();
  if (!bias.empty() && bias[0].offset % 8 != 0) return {};
  const Kernel& weight = matmul.weights[0];
  const cuda::BlasShape shape{matmul.matmul.rows,
                              weight.sizes[0],
                              weight.sizes[1],
                              matmul.matmul.input.strides[0],
                              weight.nodes[0].access.strides[0],
                              matmul.matmul.input.dtype == DType::BF16,
                              !bias.empty()};
  std::vector<Alternative> alternatives;
  for (const cuda::BlasAlgorithm& algorithm : cuda::BlasAlgorithm::find(device.index, shape, kAlgorithms)) {
    const auto run = [=](const torch::jit::Stack& arguments) {
      const c10::DeviceGuard guard(torch_device(device));
      cuda::use_device(device.index);
      const at::Tensor& input = arguments[shape.has_bias].toTensor();
      at::Tensor result = input.new_empty({shape.rows, shape.columns});
      const c10::Storage workspace = allocate(device, static_cast<int64_t>(algorithm.workspace_bytes()));
      algorithm.launch(input.const_data_ptr(), arguments[shape.has_bias + 1].toTensor().const_data_ptr(),
                       arguments[0].toTensor().const_data_ptr(), result.data_ptr(), workspace.mutable_data(),
                       current_stream(device));
      return result;
    };
    alternatives.push_back({with_algorithm(op, {c10::str("cublaslt_", alternatives.size()), run}), std::nullopt});
  }
  return alternatives;
}

}  // namespace respool
