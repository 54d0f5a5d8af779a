#include "engine/lower/operands.h"

#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include "engine/aten/tensors.h"

namespace respool {
namespace {

const View& result_of(const Op& op) {
  Operands::require(op.written.size() == 1 || (op.written.empty() && !op.results.empty()));
  return op.written.empty() ? op.results[0] : op.args[op.written[0]];
}

}  // namespace

Operands::Operands(const Op& op, Device device, int variant, std::vector<Buffer>& buffers)
    : kernel(result_of(op).sizes),
      on_cuda(device.is_cuda()),
      op_(op),
      result_(result_of(op)),
      device_(device),
      buffers_(buffers),
      variant_(variant) {}

bool Operands::is_none(size_t position) const {
  const c10::IValue& value = plain(position);
  return !is_tensor(position) && (value.isNone() || (value.isTensor() && !value.toTensor().defined()));
}

const View& Operands::view(size_t position) const {
  require(is_tensor(position));
  return op_.args[aten_call(op_).hole_at(position)->args[0]];
}

c10::Scalar Operands::scalar(size_t position) const {
  require(!is_tensor(position) && !is_none(position));
  const c10::IValue& value = plain(position);
  c10::Scalar scalar = value.isTensor() ? value.toTensor().item() : value.toScalar();
  require(!scalar.isComplex() && scalar.type() != at::kUInt64);
  return scalar;
}

DType Operands::promoted(std::initializer_list<size_t> positions) const {
  at::native::ResultTypeState state;
  const auto raise = [](c10::ScalarType& so_far, c10::ScalarType type) {
    so_far = so_far == c10::ScalarType::Undefined ? type : c10::promoteTypes(so_far, type);
  };
  for (size_t position : positions) {
    if (is_tensor(position)) {
      raise(view(position).sizes.empty() ? state.zeroResult : state.dimResult, torch_type(view(position)));
    } else {
      const c10::Scalar value = scalar(position);
      raise(state.wrappedResult, value.isFloatingPoint() ? c10::get_default_dtype_as_scalartype() : value.type());
    }
  }
  const DType type = dtype_of(at::native::result_type(state));
  require(type != DType::Other);
  return type;
}

int Operands::number(size_t position, DType type) {
  require(!is_fp8(type));
  const c10::Scalar value = scalar(position);
  if (!value.isFloatingPoint()) return kernel.integer(value.toLong(), type);
  require(is_float(type));
  return kernel.constant(value.toDouble(), type);
}

int Operands::rounded(size_t position, DType type) {
  if (!is_tensor(position)) return number(position, type);
  // What a float out of range becomes as an integer is not defined.
  require(!is_integer(type) || (!is_float(view(position).dtype) && !is_fp8(view(position).dtype)));
  return kernel.cast(kernel.load(view(position)), type);
}

int Operands::widened(size_t position, DType type) {
  return is_tensor(position) ? kernel.cast(rounded(position, type), math_type(type))
                             : number(position, math_type(type));
}

void Operands::next_kernel(Dims sizes) {
  Kernel done = std::exchange(kernel, KernelBuilder(std::move(sizes))).finish();
  if (!done.stores.empty()) kernels_.push_back(std::move(done));
}

View Operands::temporary(const Dims& sizes) {
  View view{static_cast<BufferId>(buffers_.size()), DType::Other, 0, 0, 0, sizes, contiguous_strides(sizes)};
  set_type(view, at::kFloat);
  buffers_.push_back({Buffer::Kind::Temporary, device_, view.end_byte()});
  return view;
}

std::vector<Kernel> Operands::finish() {
  next_kernel({});
  return std::move(kernels_);
}

int Operands::choose(int count) {
  choices_ = count;
  return variant_;
}

}  // namespace respool
