#pragma once

#include <bit>
#include <cstdint>

namespace respool {

// The element types that kernels understand. Any other type of torch's is `Other`, and is left to ATen.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, E4M3, E5M2, F16, BF16, F32, F64, Other };

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::I16:
    case DType::F16:
    case DType::BF16:
      return 2;
    case DType::I32:
    case DType::F32:
      return 4;
    case DType::I64:
    case DType::F64:
      return 8;
    default:
      return 1;
  }
}

constexpr bool is_integer(DType dtype) { return dtype >= DType::U8 && dtype <= DType::I64; }
// These are only moved and converted, so `is_float` leaves them out.
constexpr bool is_fp8(DType dtype) { return dtype == DType::E4M3 || dtype == DType::E5M2; }
constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr bool is_float(DType dtype) { return is_half(dtype) || dtype == DType::F32 || dtype == DType::F64; }

// The type that eager computes in before it rounds to `dtype`.
constexpr DType math_type(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }

// Compares by bits: 0.0 is not -0.0, and a NaN is itself.
constexpr bool same_double(double a, double b) { return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b); }

}  // namespace respool
