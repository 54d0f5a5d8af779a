#include "kernels/builder.h"

#include <bit>

#include "kernels/space.h"

namespace respool {

Access KernelBuilder::access(const View& view) const {
  Access access{view.buffer, view.dtype, view.offset, Dims(kernel_.sizes.size(), 0)};
  for (size_t back = 1; back <= view.sizes.size() && back <= access.strides.size(); ++back) {
    const size_t d = view.sizes.size() - back;
    if (view.sizes[d] != 1) access.strides[access.strides.size() - back] = view.strides[d];
  }
  return access;
}

int KernelBuilder::load(const View& view) {
  return kernel_.add({Opcode::Load, view.dtype, {-1, -1, -1}, 0, access(view)});
}

int KernelBuilder::literal(uint64_t bits, DType dtype) {
  return kernel_.add({Opcode::Constant, dtype, {-1, -1, -1}, bits, {}});
}

int KernelBuilder::constant(double value, DType dtype) {
  if (dtype == DType::F64) return literal(std::bit_cast<uint64_t>(value), dtype);
  if (is_float(dtype)) return cast(literal(std::bit_cast<uint32_t>(static_cast<float>(value)), DType::F32), dtype);
  return integer(dtype == DType::Bool ? value != 0 : static_cast<int64_t>(value), dtype);
}

int KernelBuilder::integer(int64_t value, DType dtype) {
  if (dtype == DType::F64) return constant(static_cast<double>(value), dtype);
  if (is_float(dtype)) return constant(static_cast<float>(value), dtype);
  return literal(dtype == DType::Bool ? value != 0 : static_cast<uint64_t>(value), dtype);
}

int KernelBuilder::cast(int value, DType dtype) {
  const DType from = type_of(value);
  if (from == dtype) return value;
  // A 16-bit float holds any byte exactly.
  if (const int wide = cast_source(value); is_half(from) && dtype == DType::F32 && wide >= 0) {
    if (const int first = cast_source(wide); first >= 0 && size_of(type_of(first)) == 1) return wide;
  }
  // Torch converts to and from the narrow floats by way of float32, and so rounds a double twice.
  if ((is_half(from) || is_half(dtype) || is_fp8(from) || is_fp8(dtype)) && from != DType::F32 && dtype != DType::F32) {
    return cast(cast(value, DType::F32), dtype);
  }
  return kernel_.add({Opcode::Cast, dtype, {value, -1, -1}, 0, {}});
}

int KernelBuilder::apply(Opcode code, int a, int b, int c) {
  const bool compares = code >= Opcode::Equal && code <= Opcode::LessEqual;
  const DType dtype = compares ? DType::Bool : type_of(code == Opcode::Select ? b : a);
  return kernel_.add({code, dtype, {a, b, c}, 0, {}});
}

void KernelBuilder::store(const View& view, int value) {
  kernel_.stores.push_back({access(view), cast(value, view.dtype)});
}

void KernelBuilder::reduce(const Reduction& reduction, int value, const std::vector<View>& statistics) {
  kernel_.reduction = reduction;
  for (int i = 0; i < std::ssize(statistics); ++i) kernel_.stores.push_back({access(statistics[i]), value, i});
}

Kernel KernelBuilder::finish() {
  prune(kernel_);
  simplify(kernel_);
  return std::move(kernel_);
}

}  // namespace respool
