#include "kernels/cpu_kernel.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <type_traits>

#if defined(__x86_64__) && !defined(__clang__)
#define RESPOOL_VECTORISED __attribute__((flatten, target_clones("avx2", "default"), optimize("O3")))
#else
#define RESPOOL_VECTORISED
#endif

namespace respool {
namespace {

constexpr int64_t kTile = 512;  // elements

// Calls `visit` with a value of the C++ type of a dtype. Bool is a byte that holds 0 or 1.
template <typename Visitor>
void with_type(DType dtype, Visitor&& visit) {
  if (dtype == DType::F32) return visit(float{});
  if (dtype == DType::F64) return visit(double{});
  if (dtype == DType::I64) return visit(int64_t{});
  if (dtype == DType::I32) return visit(int32_t{});
  return visit(uint8_t{});
}

template <typename Out, typename In, typename Function>
void map(void* out, const void* a, const void* b, int64_t count, Function function) {
  auto* __restrict result = static_cast<Out*>(out);
  for (int64_t i = 0; i < count; ++i) {
    result[i] = static_cast<Out>(function(static_cast<const In*>(a)[i], static_cast<const In*>(b)[i]));
  }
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
      return map<Wrapping, Wrapping>(out, a, b, count, std::multiplies<>());
    case Opcode::Equal:
      return map<uint8_t, T>(out, a, b, count, std::equal_to<>());
    case Opcode::NotEqual:
      return map<uint8_t, T>(out, a, b, count, std::not_equal_to<>());
    case Opcode::Less:
      return map<uint8_t, T>(out, a, b, count, std::less<>());
    case Opcode::LessEqual:
      return map<uint8_t, T>(out, a, b, count, std::less_equal<>());
    case Opcode::And:
      return map<uint8_t, uint8_t>(out, a, b, count, std::bit_and<>());
    case Opcode::Or:
      return map<uint8_t, uint8_t>(out, a, b, count, std::bit_or<>());
    default:
      break;
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (node.code == Opcode::Div) map<T, T>(out, a, b, count, std::divides<>());
    if (node.code == Opcode::Neg) map<T, T>(out, a, a, count, [](T x, T) { return -x; });
    if (node.code == Opcode::Abs) map<T, T>(out, a, a, count, [](T x, T) { return std::abs(x); });
    if (node.code == Opcode::Sqrt) map<T, T>(out, a, a, count, [](T x, T) { return std::sqrt(x); });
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

RESPOOL_VECTORISED void evaluate(const Node& node, DType operand_type, void* out, const std::array<const void*, 3>& in,
                                 int64_t count) {
  if (node.code == Opcode::Select)
    return with_type(node.dtype, [&](auto type) { select<decltype(type)>(out, in, count); });
  with_type(operand_type, [&](auto type) { evaluate_as<decltype(type)>(node, out, in[0], in[1], count); });
}

RESPOOL_VECTORISED void move(DType dtype, void* to, int64_t to_stride, const void* from, int64_t from_stride,
                             int64_t count) {
  with_type(dtype, [&](auto value) {
    using T = decltype(value);
    if (to_stride == 1 && from_stride == 1) {
      std::memcpy(to, from, count * sizeof(T));
    } else if (to_stride == 1 && from_stride == 0) {
      std::memcpy(&value, from, sizeof(T));
      std::fill_n(static_cast<T*>(to), count, value);
    } else {
      for (int64_t i = 0; i < count; ++i)
        static_cast<T*>(to)[i * to_stride] = static_cast<const T*>(from)[i * from_stride];
    }
  });
}

// The rows, whole or in part, that make up a tile.
class Rows {
 public:
  void cover(const Dims& sizes, int64_t begin, int64_t count) {
    rank_ = sizes.size();
    lengths_.clear();
    starts_.clear();
    while (count > 0) {
      starts_.resize(starts_.size() + rank_);
      int64_t* index = starts_.data() + starts_.size() - rank_;
      int64_t rest = begin;
      for (size_t d = rank_; d-- > 0; rest /= sizes[d]) index[d] = rest % sizes[d];
      lengths_.push_back(rank_ == 0 ? 1 : std::min(count, sizes.back() - index[rank_ - 1]));
      begin += lengths_.back();
      count -= lengths_.back();
    }
  }

  void transfer(const Access& access, char* buffer, char* tile, bool to_tile) const {
    const int item = size_of(access.dtype);
    const int64_t stride = rank_ == 0 ? 1 : access.strides.back();
    for (size_t row = 0; row < lengths_.size(); tile += lengths_[row++] * item) {
      int64_t offset = access.offset;
      for (size_t d = 0; d < rank_; ++d) offset += starts_[row * rank_ + d] * access.strides[d];
      char* memory = buffer + offset * item;
      if (to_tile) {
        move(access.dtype, tile, 1, memory, stride, lengths_[row]);
      } else {
        move(access.dtype, memory, stride, tile, 1, lengths_[row]);
      }
    }
  }

 private:
  size_t rank_ = 0;
  Dims lengths_;
  Dims starts_;  // `rank_` indices a row
};

}  // namespace

bool runs_on_cpu(const Kernel& kernel) {
  return std::none_of(kernel.nodes.begin(), kernel.nodes.end(),
                      [](const Node& node) { return is_half(node.dtype) || node.code >= Opcode::Fma; });
}

void run_on_cpu(const Kernel& kernel, std::span<char* const> addresses, int64_t begin, int64_t end) {
  thread_local std::vector<double> tiles;
  thread_local Rows rows;
  tiles.resize(std::max(tiles.size(), kernel.nodes.size() * kTile));
  double* const first_tile = tiles.data();
  const auto tile = [&](int64_t node) {
    return node < 0 ? nullptr : reinterpret_cast<char*>(first_tile + node * kTile);
  };

  for (int64_t at = begin; at < end; at += kTile) {
    const int64_t count = std::min(kTile, end - at);
    rows.cover(kernel.sizes, at, count);
    for (int64_t n = 0; n < std::ssize(kernel.nodes); ++n) {
      const Node& node = kernel.nodes[n];
      if (node.code == Opcode::Load) {
        rows.transfer(node.access, addresses[node.access.buffer], tile(n), true);
      } else if (node.code != Opcode::Constant) {
        evaluate(node, kernel.nodes[node.in[0]].dtype, tile(n), {tile(node.in[0]), tile(node.in[1]), tile(node.in[2])},
                 count);
      } else if (at == begin) {
        move(node.dtype, tile(n), 1, &node.bits, 0, count);
      }
    }
    for (const Store& store : kernel.stores) {
      rows.transfer(store.access, addresses[store.access.buffer], tile(store.node), false);
    }
  }
}

}  // namespace respool
