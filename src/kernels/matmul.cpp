#include "kernels/matmul.h"

namespace respool {

Kernel make_matmul(const View& input, const View& weight, const std::optional<View>& bias, const View& result) {
  // The stride of a single row may be anything.
  const auto access = [](const View& view) {
    return Access{view.buffer, view.dtype, view.offset, {view.sizes[0] > 1 ? view.strides[0] : view.sizes[1], 1}};
  };
  const DType dtype = result.dtype;
  Kernel kernel;
  kernel.matmul = {input.sizes[0], input.sizes[1], divide_up(input.sizes[1], kSlab), false, access(input)};
  const Store nowhere{{.strides = {0, 0}}, 0};
  kernel.weights.push_back(
      {weight.sizes, {{.code = Opcode::Load, .dtype = dtype, .access = access(weight)}}, {nowhere}});

  Kernel& stage = kernel.stages.emplace_back();
  stage.sizes = result.sizes;
  int sum = stage.add({Opcode::MatmulSum, DType::F32});
  if (bias) {
    const int loaded =
        stage.add({.code = Opcode::Load, .dtype = dtype, .access = {bias->buffer, dtype, bias->offset, {0, 1}}});
    sum = stage.add({Opcode::Add, DType::F32, {sum, stage.add({Opcode::Cast, DType::F32, {loaded, -1, -1}}), -1}});
  }
  stage.stores.push_back({access(result), stage.add({Opcode::Cast, dtype, {sum, -1, -1}})});
  return kernel;
}

}  // namespace respool
