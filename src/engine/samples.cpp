#include "engine/samples.h"

#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <random>

#include "engine/tensors.h"

namespace respool {
namespace {

using Limits = std::numeric_limits<float>;
constexpr std::array<double, 12> kSpecial = {0.0,
                                             -0.0,
                                             1,
                                             -1,
                                             0.5,
                                             -2,
                                             Limits::infinity(),
                                             -Limits::infinity(),
                                             Limits::quiet_NaN(),
                                             Limits::max(),
                                             Limits::min(),
                                             -Limits::denorm_min()};

template <typename T>
uint64_t bits_of(T value) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return bits;
}

uint64_t encode(double value, DType dtype) {
  if (dtype == DType::F16) return bits_of(c10::Half(static_cast<float>(value)));
  if (dtype == DType::BF16) return bits_of(c10::BFloat16(static_cast<float>(value)));
  return dtype == DType::F32 ? bits_of(static_cast<float>(value)) : bits_of(value);
}

uint64_t sample(DType dtype, int series, uint64_t index, uint64_t random) {
  if (dtype == DType::Bool) return random & 1;
  if (is_half(dtype) && series == 0) return index;
  const bool any_bits = index % 8 == 7;
  if (!is_float(dtype)) return any_bits ? random : random % 16 - 4;
  if (index < kSpecial.size() * kSpecial.size()) {
    return encode(kSpecial[(series % 2 == 0 ? index : index / kSpecial.size()) % kSpecial.size()], dtype);
  }
  // The range in which activations bend, at several scales.
  const double unit = static_cast<double>(static_cast<int64_t>(random)) * 0x1p-63;
  return any_bits ? random : encode(unit * static_cast<double>(1 << (index % 5)), dtype);
}

}  // namespace

c10::Storage make_samples(const View& type, int64_t count, int series, Device device) {
  const int64_t bytes = count * type.item_size;
  const c10::Storage host = allocate({}, bytes);
  std::mt19937_64 random(series);  // NOLINT(cert-msc51-cpp): the same values in every process
  auto* next = static_cast<char*>(host.mutable_data());
  for (int64_t i = 0; i < count; ++i, next += type.item_size) {
    const uint64_t bits = sample(type.dtype, series, i, random());
    std::memcpy(next, &bits, type.item_size);
  }
  return bytes_of(host, 0, bytes).to(torch_device(device)).storage();
}

}  // namespace respool
