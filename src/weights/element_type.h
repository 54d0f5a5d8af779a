#pragma once

#include <cstdint>
#include <string_view>

namespace respool::weights {

// Packed: several values to a byte. Blocks: GGUF's, which hold values with their scales.
enum class Kind : uint8_t { Integer, Float, Complex, Packed, Blocks };

struct ElementType {
  std::string_view name;
  int bits;  // of a block
  Kind kind;
  int block = 1;  // the values in one
};

// All that the safetensors format defines.
inline constexpr ElementType kElementTypes[] = {
    {"BOOL", 8, Kind::Integer},      {"U8", 8, Kind::Integer},    {"I8", 8, Kind::Integer},
    {"U16", 16, Kind::Integer},      {"I16", 16, Kind::Integer},  {"U32", 32, Kind::Integer},
    {"I32", 32, Kind::Integer},      {"U64", 64, Kind::Integer},  {"I64", 64, Kind::Integer},
    {"F8_E4M3", 8, Kind::Float},     {"F8_E5M2", 8, Kind::Float}, {"F8_E4M3FNUZ", 8, Kind::Float},
    {"F8_E5M2FNUZ", 8, Kind::Float}, {"F8_E8M0", 8, Kind::Float}, {"F16", 16, Kind::Float},
    {"BF16", 16, Kind::Float},       {"F32", 32, Kind::Float},    {"F64", 64, Kind::Float},
    {"C64", 64, Kind::Complex},      {"F4", 4, Kind::Packed},     {"F6_E2M3", 6, Kind::Packed},
    {"F6_E3M2", 6, Kind::Packed},
};

// Null if there is none of that name.
constexpr const ElementType* element_type(std::string_view name) {
  for (const ElementType& type : kElementTypes) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

}  // namespace respool::weights
