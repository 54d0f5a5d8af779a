#include "engine/lower/samples.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "engine/aten/tensors.h"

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

// Between -1 and 1.
double unit_of(uint64_t random) { return static_cast<double>(static_cast<int64_t>(random)) * 0x1p-63; }

uint64_t sample(DType dtype, int series, uint64_t index, uint64_t random) {
  if (dtype == DType::Bool) return random & 1;
  if ((is_half(dtype) || is_fp8(dtype)) && series == 0) return index;
  const bool any_bits = index % 8 == 7;
  if (!is_float(dtype)) return any_bits ? random : random % 16 - 4;
  if (index < kSpecial.size() * kSpecial.size()) {
    return encode(kSpecial[(series % 2 == 0 ? index : index / kSpecial.size()) % kSpecial.size()], dtype);
  }
  // The range in which activations bend, at several scales.
  const double unit = unit_of(random);
  return any_bits ? random : encode(unit * static_cast<double>(1 << (index % 5)), dtype);
}

// These two give one period of up to `count` values.
std::vector<double> scattered_values(int64_t count, RowSamples kind, std::mt19937_64& random) {
  std::vector<double> values(std::min<int64_t>(count, 8191));  // a prime, so that rows differ
  for (double& value : values) {
    const double unit = unit_of(random());
    value = kind == RowSamples::Cancelling ? std::ldexp(unit, static_cast<int>(random() % 21) - 10) : unit * 4 + 0.5;
    if (kind == RowSamples::Special && random() % 512 == 0) value = kSpecial[random() % kSpecial.size()];
  }
  return values;
}

std::vector<double> stepped_rows(int64_t count, int64_t row, std::mt19937_64& random) {
  constexpr int64_t kLongestPeriod = 1 << 17;
  const auto length = static_cast<size_t>(std::min(row, kLongestPeriod));
  std::vector<double> values(std::min<int64_t>(count, kLongestPeriod / length * length));
  std::array<double, 17> steps{};
  for (size_t start = 0; start + length <= values.size(); start += length) {
    for (double& step : steps) step = unit_of(random()) / 8;
    steps[random() % std::bit_width(length - 1)] += 1;
    for (size_t i = 1; i < length; ++i) values[start + i] = values[start + (i & (i - 1))] + steps[std::countr_zero(i)];
  }
  for (double& value : values) value += unit_of(random()) / 16;
  return values;
}

}  // namespace

c10::Storage make_row_samples(const View& view, int64_t row, RowSamples kind, int series, Device device) {
  const c10::ScalarType type = c10::toRealValueType(torch_type(view));
  const int64_t count = view.end_byte() / static_cast<int64_t>(c10::elementSize(type));
  std::mt19937_64 random(series);  // NOLINT(cert-msc51-cpp): the same values in every process
  std::vector<double> values =
      kind == RowSamples::Stepped ? stepped_rows(count, row, random) : scattered_values(count, kind, random);
  const int64_t bytes = std::ssize(values) * 8;
  const at::Tensor period =
      bytes_of(borrow({}, reinterpret_cast<char*>(values.data()), bytes), 0, bytes).view(at::kDouble);
  const at::Tensor all = period.to(torch_device(device)).to(type).repeat({(count - 1) / std::ssize(values) + 1});
  if (kind == RowSamples::Cancelling && type == torch_type(view)) {
    const at::Tensor rows = make_tensor(all.storage(), 0, view);
    const int64_t half = rows.size(-1) / 2;
    rows.narrow(-1, half, half).copy_(rows.narrow(-1, 0, half).roll(7, -1).neg_());
    rows.narrow(-1, half * 2, rows.size(-1) % 2).zero_();
  }
  return all.storage();
}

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
