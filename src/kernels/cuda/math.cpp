#include "kernels/cuda/math.h"

#include <fmt/format.h>

#include <stdexcept>

namespace respool {
namespace {

constexpr std::string_view kPrelude =
#include "embedded/math.cuh.inc"
    ;

std::string cast(DType from, DType to, const std::string& value) {
  if (to == DType::BF16) return fmt::format("round_bf16({})", value);
  if (to == DType::F16) return fmt::format("to_f16({})", value);
  if (from == DType::F16) return fmt::format("from_f16({})", value);
  if (is_fp8(to)) return fmt::format("to_{}({})", to == DType::E4M3 ? "e4m3" : "e5m2", value);
  if (is_fp8(from)) return fmt::format("from_{}({})", from == DType::E4M3 ? "e4m3" : "e5m2", value);
  return fmt::format("({}){}", register_type(to), value);
}

std::string shift(const Node& node, const std::string& value, const std::string& amount) {
  const int bits = 8 * size_of(node.dtype);
  const std::string_view type = register_type(node.dtype);
  const std::string fits = fmt::format("(unsigned long long){} < {}", amount, bits);
  if (node.code == Opcode::ShiftLeft)
    return fmt::format("({})({} ? (unsigned long long){} << {} : 0)", type, fits, value, amount);
  return fmt::format("({})({} >> ({} ? {} : {}))", type, value, fits, amount,
                     node.dtype == DType::U8 ? bits : bits - 1);
}

}  // namespace

std::string_view cuda_prelude() { return kPrelude; }

std::string_view memory_type(DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::U8:
    case DType::E4M3:
    case DType::E5M2:
      return "unsigned char";
    case DType::I8:
      return "signed char";
    case DType::I16:
      return "short";
    case DType::I32:
      return "int";
    case DType::I64:
      return "long long";
    case DType::F16:
    case DType::BF16:
      return "unsigned short";
    case DType::F32:
      return "float";
    case DType::F64:
      return "double";
    default:
      throw std::logic_error("a kernel has an operand of an unsupported type");
  }
}

std::string_view register_type(DType dtype) {
  if (dtype == DType::Bool) return "bool";
  return dtype == DType::BF16 ? "float" : memory_type(dtype);
}

std::string to_register(DType dtype, const std::string& stored) {
  return dtype == DType::BF16 ? fmt::format("__uint_as_float((unsigned){} << 16)", stored) : stored;
}

std::string to_memory(DType dtype, const std::string& value) {
  if (dtype == DType::BF16) return fmt::format("(unsigned short)(__float_as_uint({}) >> 16)", value);
  return dtype == DType::Bool ? "(unsigned char)" + value : value;
}

std::string cuda_expression(const Node& node, DType operand_type, const std::array<std::string, 3>& operands) {
  const std::string& a = operands[0];
  const std::string& b = operands[1];
  const std::string& c = operands[2];
  const bool single = operand_type == DType::F32;
  const auto infix = [&](const char* sign) { return fmt::format("{} {} {}", a, sign, b); };
  // The _rn intrinsics are never contracted into a multiply-add. Integers wrap around.
  const auto arithmetic = [&](const char* name, const char* sign) {
    if (is_float(operand_type)) return fmt::format("__{}{}_rn({}, {})", single ? 'f' : 'd', name, a, b);
    return fmt::format("({})((unsigned long long){} {} {})", register_type(node.dtype), a, sign, b);
  };
  const auto library = [&](const char* name) {
    return fmt::format("{}{}({}{}{})", name, single ? "f" : "", a, b.empty() ? "" : ", ", b);
  };
  switch (node.code) {
    case Opcode::Cast:
      return cast(operand_type, node.dtype, a);
    case Opcode::Select:
      return fmt::format("{} ? {} : {}", a, b, c);
    case Opcode::Add:
      return arithmetic("add", "+");
    case Opcode::Sub:
      return arithmetic("sub", "-");
    case Opcode::Mul:
      return arithmetic("mul", "*");
    case Opcode::Div:
      return arithmetic("div", "/");
    case Opcode::Fma:
      return fmt::format("{}({}, {}, {})", single ? "__fmaf_rn" : "__fma_rn", a, b, c);
    case Opcode::Neg:  // as a sum, like Abs: folded into a selection it would keep a NaN that ATen's replaces
      return fmt::format("__{}sub_rn(-0.0f, {})", single ? 'f' : 'd', a);
    case Opcode::Equal:
      return infix("==");
    case Opcode::NotEqual:
      return infix("!=");
    case Opcode::Less:
      return infix("<");
    case Opcode::LessEqual:
      return infix("<=");
    case Opcode::And:
      return infix(operand_type == DType::Bool ? "&&" : "&");
    case Opcode::Or:
      return infix(operand_type == DType::Bool ? "||" : "|");
    case Opcode::Xor:
      return infix("^");
    case Opcode::ShiftLeft:
    case Opcode::ShiftRight:
      return shift(node, a, b);
    case Opcode::Round:
      return library("rint");
    case Opcode::Floor:
      return library("floor");
    case Opcode::Abs:
      return fmt::format("__{}add_rn({}, -0.0f)", single ? 'f' : 'd', library("fabs"));
    case Opcode::Max:
      return library("fmax");
    case Opcode::Min:
      return library("fmin");
    case Opcode::Sqrt:
      return library("sqrt");
    case Opcode::Rsqrt:
      return library("rsqrt");
    case Opcode::Exp:
      return library("exp");
    case Opcode::Log:
      return library("log");
    case Opcode::Sin:
      return library("sin");
    case Opcode::Cos:
      return library("cos");
    case Opcode::Tanh:
      return library("tanh");
    case Opcode::Erf:
      return library("erf");
    case Opcode::QuickExp2:
      return fmt::format("quick_exp2({})", a);
    case Opcode::QuickReciprocal:
      return fmt::format("quick_reciprocal({})", a);
    default:
      throw std::logic_error("a load or a constant is not an expression");
  }
}

}  // namespace respool
