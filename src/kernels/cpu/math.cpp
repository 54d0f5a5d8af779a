#include "kernels/cpu/math.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <type_traits>

namespace respool {
namespace {

// Calls `visit` with a value of the C++ type of a dtype. Bool is a byte that holds 0 or 1.
template <typename Visitor>
void with_type(DType dtype, Visitor&& visit) {
  if (dtype == DType::F32) return visit(float{});
  if (dtype == DType::F64) return visit(double{});
  if (dtype == DType::I64) return visit(int64_t{});
  if (dtype == DType::I32) return visit(int32_t{});
  if (dtype == DType::I16) return visit(int16_t{});
  if (dtype == DType::I8) return visit(int8_t{});
  return visit(uint8_t{});
}

template <typename Out, typename In, typename Function>
void map(void* out, const void* a, const void* b, int64_t count, Function function) {
  auto* __restrict result = static_cast<Out*>(out);
  for (int64_t i = 0; i < count; ++i) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number, and keeps its sign
    result[i] = static_cast<Out>(function(static_cast<const In*>(a)[i], static_cast<const In*>(b)[i]));
  }
}

template <typename T>
void evaluate_bits(Opcode code, void* out, const void* a, const void* b, int64_t count) {
  using Bits = std::make_unsigned_t<T>;
  constexpr Bits kBits = 8 * sizeof(T);
  if (code == Opcode::And) map<T, T>(out, a, b, count, std::bit_and<>());
  if (code == Opcode::Or) map<T, T>(out, a, b, count, std::bit_or<>());
  if (code == Opcode::Xor) map<T, T>(out, a, b, count, std::bit_xor<>());
  if (code == Opcode::ShiftLeft)
    map<Bits, Bits>(out, a, b, count, [](Bits x, Bits n) { return n < kBits ? x << n : 0; });
  if (code == Opcode::ShiftRight)
    map<T, T>(out, a, b, count, [](T x, T n) { return x >> std::min<Bits>(n, kBits - std::is_signed_v<T>); });
}

template <typename T>
void evaluate_as(const Node& node, void* out, const void* a, const void* b, int64_t count) {
  // Integers wrap around.
  using Wrapping =
      typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::type_identity<T>>::type;
  switch (node.code) {
    case Opcode::Cast:
      if (node.dtype == DType::Bool) return map<uint8_t, T>(out, a, a, count, [](T x, T) { return x != 0; });
      return with_type(node.dtype, [&](auto to) { map<decltype(to), T>(out, a, a, count, [](T x, T) { return x; }); });
    case Opcode::Add:
      return map<Wrapping, Wrapping>(out, a, b, count, std::plus<>());
    case Opcode::Sub:
      return map<Wrapping, Wrapping>(out, a, b, count, std::minus<>());
    case Opcode::Mul:
      return map<Wrapping, Wrapping>(out, a, b, count, std::multiplies<std::common_type_t<Wrapping, unsigned>>());
    case Opcode::Equal:
      return map<uint8_t, T>(out, a, b, count, std::equal_to<>());
    case Opcode::NotEqual:
      return map<uint8_t, T>(out, a, b, count, std::not_equal_to<>());
    case Opcode::Less:
      return map<uint8_t, T>(out, a, b, count, std::less<>());
    case Opcode::LessEqual:
      return map<uint8_t, T>(out, a, b, count, std::less_equal<>());
    default:
      break;
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (node.code == Opcode::Div) map<T, T>(out, a, b, count, std::divides<>());
    if (node.code == Opcode::Neg) map<T, T>(out, a, a, count, [](T x, T) { return -x; });
    if (node.code == Opcode::Abs) map<T, T>(out, a, a, count, [](T x, T) { return std::abs(x); });
    if (node.code == Opcode::Sqrt) map<T, T>(out, a, a, count, [](T x, T) { return std::sqrt(x); });
    if (node.code == Opcode::Round) map<T, T>(out, a, a, count, [](T x, T) { return std::nearbyint(x); });
    if (node.code == Opcode::Floor) map<T, T>(out, a, a, count, [](T x, T) { return std::floor(x); });
  } else {
    evaluate_bits<T>(node.code, out, a, b, count);
  }
}

template <typename T>
void select(void* out, const std::array<const void*, 3>& in, int64_t count) {
  auto* __restrict result = static_cast<T*>(out);
  for (int64_t i = 0; i < count; ++i) {
    const T yes = static_cast<const T*>(in[1])[i];
    const T no = static_cast<const T*>(in[2])[i];
    result[i] = static_cast<const uint8_t*>(in[0])[i] ? yes : no;
  }
}

template <typename T>
void multiply_add(void* out, const std::array<const void*, 3>& in, int64_t count) {
  auto* __restrict result = static_cast<T*>(out);
  const auto* a = static_cast<const T*>(in[0]);
  const auto* b = static_cast<const T*>(in[1]);
  const auto* c = static_cast<const T*>(in[2]);
  for (int64_t i = 0; i < count; ++i) result[i] = std::fma(a[i], b[i], c[i]);
}

}  // namespace

RESPOOL_VECTORISED void evaluate(const Node& node, DType operand_type, void* out, const std::array<const void*, 3>& in,
                                 int64_t count) {
  if (node.code == Opcode::Select)
    return with_type(node.dtype, [&](auto type) { select<decltype(type)>(out, in, count); });
  if (node.code == Opcode::Fma)
    return node.dtype == DType::F32 ? multiply_add<float>(out, in, count) : multiply_add<double>(out, in, count);
  with_type(operand_type, [&](auto type) { evaluate_as<decltype(type)>(node, out, in[0], in[1], count); });
}

RESPOOL_VECTORISED void copy_strided(DType dtype, void* to, int64_t to_stride, const void* from, int64_t from_stride,
                                     int64_t count) {
  with_type(dtype, [&](auto value) {
    using T = decltype(value);
    if (to_stride == 1 && from_stride == 1) {
      std::memcpy(to, from, count * sizeof(T));
    } else if (to_stride == 1 && from_stride == 0) {
      std::memcpy(&value, from, sizeof(T));
      std::fill_n(static_cast<T*>(to), count, value);
    } else if (to_stride == 1 && from_stride == 2) {  // the pairs of a rotary embedding
      for (int64_t i = 0; i < count; ++i) static_cast<T*>(to)[i] = static_cast<const T*>(from)[i * 2];
    } else {
      for (int64_t i = 0; i < count; ++i)
        static_cast<T*>(to)[i * to_stride] = static_cast<const T*>(from)[i * from_stride];
    }
  });
}

}  // namespace respool
