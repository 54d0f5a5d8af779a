#include "engine/lower/formulas.h"

#include <cmath>
#include <map>
#include <numbers>

#include "kernels/value.h"

namespace respool {
namespace {

using enum Opcode;

Value operand(Operands& op, size_t position, DType type) { return {&op.kernel, op.widened(position, type)}; }

// The first argument of an op that computes in floating point.
Value real_input(Operands& op) {
  Operands::require(is_float(op.result().dtype));
  return operand(op, 0, op.result().dtype);
}

DType arithmetic_type(const Operands& op) {
  const DType type = op.promoted({0, 1});
  Operands::require(is_float(type) || is_integer(type));
  return type;
}

template <Opcode kCode, size_t kLeft = 0>
int add(Operands& op) {
  const DType type = arithmetic_type(op);
  const Value a = operand(op, kLeft, type);
  const Value b = operand(op, 1 - kLeft, type);
  const double alpha = op.scalar(2).toDouble();
  if (alpha == 1) return a.apply(kCode, b).node;
  Operands::require(op.on_cuda && is_float(type) && op.is_tensor(1));
  return b.number(kCode == Add ? alpha : -alpha).apply(Fma, b, a).node;
}

int multiply(Operands& op) {
  const DType type = arithmetic_type(op);
  return (operand(op, 0, type) * operand(op, 1, type)).node;
}

int divide(Operands& op) {
  const DType type = is_float(op.promoted({0, 1})) ? op.promoted({0, 1}) : op.result().dtype;
  Operands::require(is_float(type));
  const Value a = operand(op, 0, type);
  if (op.is_tensor(1) || !op.on_cuda) return (a / operand(op, 1, type)).node;
  const double divisor = op.scalar(1).toDouble();  // on CUDA, a product with the reciprocal
  return (a * (op.choose(2) == 0 ? 1 / divisor : 1 / static_cast<float>(divisor))).node;
}

template <Opcode kCode>
int unary(Operands& op) {
  Operands::require(op.on_cuda || kCode != Sqrt);  // the CPU's comes from MKL, which does not round correctly
  return real_input(op).apply(kCode).node;
}

int round_to_even(Operands& op) {
  Operands::require(aten_call(op.op()).arguments.size() == 1);  // no decimals
  return unary<Round>(op);
}

int reciprocal(Operands& op) {
  const Value x = real_input(op);
  return (x.number(1) / x).node;
}

int rsqrt(Operands& op) {
  const Value x = real_input(op);
  return (op.on_cuda ? x.apply(Rsqrt) : x.number(1) / x.apply(Sqrt)).node;
}

int power(Operands& op) {
  Operands::require(op.is_tensor(0));
  const double exponent = op.scalar(1).toDouble();
  const Value x = real_input(op);
  if (exponent == 2) return (x * x).node;
  if (exponent == 3) return ((x * x).through(op.result().dtype) * x).node;
  Operands::require(exponent == -0.5 || exponent == -1);
  return exponent == -1 ? reciprocal(op) : rsqrt(op);
}

Value logistic_denominator(Value x) { return x.apply(Neg).apply(Exp) + 1; }

int sigmoid(Operands& op) {
  const Value x = real_input(op);
  return (x.number(1) / logistic_denominator(x)).node;
}

// bfloat16 has so few values that a third of the instructions can round each of them as ATen does. The trial sees all.
int silu(Operands& op) {
  const Value x = real_input(op);
  if (op.on_cuda && op.result().dtype == DType::BF16 && op.choose(2) == 0) {
    const Value quarter = x.number(0.25);  // keeps the reciprocal of the largest powers from becoming denormal
    const Value power = (x * -std::numbers::log2e).apply(QuickExp2);
    return (x * quarter * power.apply(Fma, quarter, quarter).apply(QuickReciprocal)).node;
  }
  return (x / logistic_denominator(x)).node;
}

int gelu(Operands& op) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  const Value x = real_input(op);
  if (op.plain(1).toStringView() == "none") return (x * 0.5 * ((x * (sqrt2 / 2)).apply(Erf) + 1)).node;
  const Value inner = x.number(0.044715).apply(Fma, x * x * x, x) * (sqrt2 * inv_sqrtpi);
  return (x * 0.5 * (inner.apply(Tanh) + 1)).node;
}

// NaN passes through. The devices differ in what becomes of a negative zero.
Value bound(const Operands& op, Value x, Value limit, bool from_below) {
  if (op.on_cuda) return x.apply(NotEqual, x).apply(Select, x, x.apply(from_below ? Max : Min, limit));
  return (from_below ? x.apply(Less, limit) : limit.apply(Less, x)).apply(Select, limit, x);
}

template <Opcode kCode>
int extreme(Operands& op) {
  const DType type = op.promoted({0, 1});
  Operands::require(op.on_cuda && is_float(type));
  const Value a = operand(op, 0, type);
  const Value b = operand(op, 1, type);
  int result = op.kernel.cast(a.apply(kCode, b).node, type);
  result = op.kernel.apply(Select, b.apply(NotEqual, b).node, op.rounded(1, type), result);
  return op.kernel.apply(Select, a.apply(NotEqual, a).node, op.rounded(0, type), result);
}

int relu(Operands& op) {
  const Value x = real_input(op);
  return bound(op, x, x.number(0), true).node;
}

// The positions of the lower and the upper limit; 0 if the op has none.
template <size_t kLow, size_t kHigh>
int clamp(Operands& op) {
  Value x = real_input(op);
  for (const size_t position : {kLow, kHigh}) {
    if (position == 0 || op.is_none(position)) continue;
    x = bound(op, x, x.number(op.scalar(position).toDouble()), position == kLow);
  }
  return x.node;
}

int leaky_relu(Operands& op) {
  const Value x = real_input(op);
  return x.number(0).apply(Less, x).apply(Select, x, x * op.scalar(1).toDouble()).node;
}

template <Opcode kCode, size_t kLeft = 0>
int compare(Operands& op) {
  const DType type = op.promoted({0, 1});
  const auto side = [&](size_t position) { return op.kernel.cast(op.rounded(position, type), math_type(type)); };
  return op.kernel.apply(kCode, side(kLeft), side(1 - kLeft));
}

template <Opcode kCode>
int logic(Operands& op) {
  return op.kernel.apply(kCode, op.rounded(0, DType::Bool), op.rounded(1, DType::Bool));
}

template <Opcode kCode>
int bitwise(Operands& op) {
  const DType type = op.promoted({0, 1});
  Operands::require(is_integer(type) || (type == DType::Bool && kCode < ShiftLeft));
  return op.kernel.apply(kCode, op.rounded(0, type), op.rounded(1, type));
}

int logical_not(Operands& op) {
  return op.kernel.apply(Equal, op.rounded(0, DType::Bool), op.kernel.integer(0, DType::Bool));
}

int bitwise_not(Operands& op) {
  const DType type = op.view(0).dtype;
  return op.kernel.apply(Xor, op.rounded(0, type), op.kernel.integer(-1, type));
}

template <size_t kCondition, size_t kTrue, size_t kFalse>
int select(Operands& op) {
  const DType type = op.result().dtype;
  return op.kernel.apply(Select, op.rounded(kCondition, DType::Bool), op.rounded(kTrue, type),
                         op.rounded(kFalse, type));
}

template <size_t kPosition>
int take(Operands& op) {
  return op.rounded(kPosition, op.result().dtype);
}

// What becomes of a value that is out of range is up to ATen's compiler, or differs between versions.
int narrow(Operands& op) {
  constexpr double kLargestE4m3 = 464;  // that does not round to an overflow
  const DType type = op.result().dtype;
  Operands::require(op.on_cuda);
  const int loaded = op.kernel.load(op.view(op.op().written.size()));
  const bool is_double = op.kernel.type_of(loaded) == DType::F64 && is_integer(type);
  const Value x{&op.kernel, is_double ? loaded : op.kernel.cast(loaded, DType::F32)};
  if (is_integer(type)) {
    const bool through_long = (op.choose(2) == 0) == (type == DType::U8);
    return op.kernel.cast(x.node, through_long || type == DType::I64 ? DType::I64 : DType::I32);
  }
  if (type == DType::E5M2 || op.choose(2) == 1) return x.node;
  return x.number(kLargestE4m3).apply(Less, x.apply(Abs)).apply(Select, x.number(std::nan("")), x).node;
}

template <int kValue>
int fill(Operands& op) {
  return op.kernel.integer(kValue, op.result().dtype);
}

// ATen's own inference kernel for dense inputs.
int batch_norm(Operands& op) {
  const View& input = op.view(0);
  Operands::require(op.on_cuda && !op.plain(5).toBool() && input.sizes.size() == 4);
  const Dims& n = input.sizes;
  const Dims channels_last = {n[1] * n[2] * n[3], 1, n[1] * n[3], n[1]};
  Operands::require(input.strides == contiguous_strides(n) || input.strides == channels_last);
  const Value x = real_input(op);
  const auto channel = [&](size_t position) {
    View view = op.view(position);
    Operands::require(view.strides[0] == 1);
    view.sizes = {view.sizes[0], 1, 1};
    view.strides = {1, 0, 0};
    return Value{&op.kernel, op.kernel.cast(op.kernel.load(view), op.kernel.type_of(x.node))};
  };
  const Value inverse_deviation = (channel(4) + op.plain(7).toDouble()).apply(Rsqrt);
  return (channel(1) * (x - channel(3))).apply(Fma, inverse_deviation, channel(2)).node;
}

// For contiguous inputs cuDNN computes the same, and adds the result to a 0. For channels-last ones it has many forms.
void cudnn_batch_norm(Operands& op) {
  Operands::require(op.view(0).strides == contiguous_strides(op.view(0).sizes));
  op.kernel.store(op.result(), (Value{&op.kernel, batch_norm(op)} + 0).node);
}

}  // namespace

const Formula& narrowing_formula() {
  static const Formula formula{Formula::Kind::Computes, narrow};
  return formula;
}

const Formula* find_formula(std::string_view name) {
  using enum Formula::Kind;
  static const std::map<std::string_view, Formula> formulas = {
      {"_to_copy", {Moves, take<0>}},
      {"clone", {Moves, take<0>}},
      {"copy", {Moves, take<1>}},
      {"fill", {Moves, take<1>}},
      {"full", {Moves, take<1>}},
      {"full_like", {Moves, take<1>}},
      {"scalar_tensor", {Moves, take<0>}},
      {"zero", {Moves, fill<0>}},
      {"zeros", {Moves, fill<0>}},
      {"zeros_like", {Moves, fill<0>}},
      {"new_zeros", {Moves, fill<0>}},
      {"ones", {Moves, fill<1>}},
      {"ones_like", {Moves, fill<1>}},
      {"new_ones", {Moves, fill<1>}},
      {"where", {Computes, select<0, 1, 2>}},
      {"masked_fill", {Computes, select<1, 2, 0>}},
      {"add", {Computes, add<Add>}},
      {"sub", {Computes, add<Sub>}},
      {"rsub", {Computes, add<Sub, 1>}},
      {"mul", {Computes, multiply}},
      {"div", {Computes, divide}},
      {"neg", {Computes, unary<Neg>}},
      {"abs", {Computes, unary<Abs>}},
      {"sqrt", {Computes, unary<Sqrt>}},
      {"exp", {Computes, unary<Exp>}},
      {"log", {Computes, unary<Log>}},
      {"sin", {Computes, unary<Sin>}},
      {"cos", {Computes, unary<Cos>}},
      {"tanh", {Computes, unary<Tanh>}},
      {"erf", {Computes, unary<Erf>}},
      {"rsqrt", {Computes, rsqrt}},
      {"reciprocal", {Computes, reciprocal}},
      {"pow", {Computes, power}},
      {"sigmoid", {Computes, sigmoid}},
      {"silu", {Computes, silu}},
      {"gelu", {Computes, gelu}},
      {"relu", {Computes, relu}},
      {"leaky_relu", {Computes, leaky_relu}},
      {"clamp", {Computes, clamp<1, 2>}},
      {"hardtanh", {Computes, clamp<1, 2>}},
      {"clamp_min", {Computes, clamp<1, 0>}},
      {"clamp_max", {Computes, clamp<0, 1>}},
      {"eq", {Computes, compare<Equal>}},
      {"ne", {Computes, compare<NotEqual>}},
      {"lt", {Computes, compare<Less>}},
      {"le", {Computes, compare<LessEqual>}},
      {"gt", {Computes, compare<Less, 1>}},
      {"ge", {Computes, compare<LessEqual, 1>}},
      {"round", {Computes, round_to_even}},
      {"floor", {Computes, unary<Floor>}},
      {"maximum", {Computes, extreme<Max>}},
      {"minimum", {Computes, extreme<Min>}},
      {"logical_and", {Computes, logic<And>}},
      {"logical_or", {Computes, logic<Or>}},
      {"logical_not", {Computes, logical_not}},
      {"bitwise_and", {Computes, bitwise<And>}},
      {"bitwise_or", {Computes, bitwise<Or>}},
      {"bitwise_xor", {Computes, bitwise<Xor>}},
      {"bitwise_not", {Computes, bitwise_not}},
      {"bitwise_left_shift", {Computes, bitwise<ShiftLeft>}},
      {"bitwise_right_shift", {Computes, bitwise<ShiftRight>}},
      {"__lshift__", {Computes, bitwise<ShiftLeft>}},
      {"__ilshift__", {Computes, bitwise<ShiftLeft>}},
      {"__rshift__", {Computes, bitwise<ShiftRight>}},
      {"__irshift__", {Computes, bitwise<ShiftRight>}},
      {"native_batch_norm", {PerChannel, batch_norm}},
      {"cudnn_batch_norm", {Whole, nullptr, cudnn_batch_norm}},
  };
  const auto found = formulas.find(name);
  return found == formulas.end() ? nullptr : &found->second;
}

}  // namespace respool
