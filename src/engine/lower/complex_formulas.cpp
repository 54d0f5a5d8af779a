#include "engine/aten/tensors.h"
#include "engine/lower/formulas.h"
#include "kernels/value.h"

namespace respool {
namespace {

using enum Opcode;

// The real parts of a complex tensor, or the imaginary ones.
View part_of(View view, int imaginary) {
  Operands::require(c10::isComplexType(torch_type(view)));
  set_type(view, c10::toRealValueType(torch_type(view)));
  view.offset = view.offset * 2 + imaginary;
  for (int64_t& stride : view.strides) stride *= 2;
  return view;
}

// A rotary embedding's product. Of each pair of terms, the compiler of ATen's kernel has fused one into the sum.
// On the CPU that differs between its vector loop and its tail.
void complex_product(Operands& op) {
  Operands::require(op.on_cuda && op.op().written.empty());
  const int variant = op.choose(5);
  for (int imaginary = 0; imaginary < 2; ++imaginary) {
    const View target = part_of(op.result(), imaginary);
    op.next_kernel(target.sizes);
    const auto read = [&](size_t position, int part) {
      return Value{&op.kernel, op.kernel.cast(op.kernel.load(part_of(op.view(position), part)), target.dtype)};
    };
    const Value a = read(0, 0);
    const Value b = imaginary ? read(0, 1) : read(0, 1).apply(Neg);
    const Value c = read(1, imaginary);
    const Value d = read(1, 1 - imaginary);
    const bool fuses_second = (variant >> (1 - imaginary) & 1) != 0;
    const Value fused = fuses_second ? b.apply(Fma, d, a * c) : a.apply(Fma, c, b * d);
    op.kernel.store(target, (variant == 4 ? a * c + b * d : fused).node);
  }
}

}  // namespace

const Formula* find_complex_formula(std::string_view name) {
  static const Formula product{Formula::Kind::Whole, nullptr, complex_product};
  return name == "mul" ? &product : nullptr;
}

}  // namespace respool
