#include "engine/weights/transfers.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include "base/forks.h"
#include "weights/blocks.h"

namespace respool {
namespace {

using weights::Form;
using weights::StoredTensor;
using Type = c10::ScalarType;

constexpr std::pair<std::string_view, Type> kTypes[] = {
    {"BOOL", Type::Bool},
    {"U8", Type::Byte},
    {"I8", Type::Char},
    {"U16", Type::UInt16},
    {"I16", Type::Short},
    {"U32", Type::UInt32},
    {"I32", Type::Int},
    {"U64", Type::UInt64},
    {"I64", Type::Long},
    {"F8_E4M3", Type::Float8_e4m3fn},
    {"F8_E5M2", Type::Float8_e5m2},
    {"F8_E4M3FNUZ", Type::Float8_e4m3fnuz},
    {"F8_E5M2FNUZ", Type::Float8_e5m2fnuz},
    {"F8_E8M0", Type::Float8_e8m0fnu},
    {"F16", Type::Half},
    {"BF16", Type::BFloat16},
    {"F32", Type::Float},
    {"F64", Type::Double},
    {"C64", Type::ComplexFloat},
    {"F4", Type::Float4_e2m1fn_x2},
};

// In a forked child, the first thread to do this replaces torch's thread pool, and others would meanwhile find none.
void set_up_aten_on_this_thread() {
  static ForkSafeMutex one_at_a_time;
  thread_local bool is_set_up = false;
  if (std::exchange(is_set_up, true)) return;
  const std::lock_guard lock(one_at_a_time);
  at::get_num_threads();
}

// Copies a row of values to `to`, from its element `first` on, counted in the order of a contiguous tensor.
void copy_elements(const at::Tensor& to, int64_t first, const at::Tensor& values) {
  if (to.is_contiguous()) {
    to.view(-1).narrow(0, first, values.numel()).copy_(values);
    return;
  }
  const int64_t row = to.numel() / to.size(0);
  for (int64_t done = 0, count = 0; done < values.numel(); done += count) {
    const int64_t at = first + done;
    const int64_t left = values.numel() - done;
    if (at % row == 0 && left >= row) {
      const at::Tensor rows = to.narrow(0, at / row, left / row);
      count = rows.numel();
      rows.copy_(values.narrow(0, done, count).view(rows.sizes()));
    } else {
      count = std::min(left, row - at % row);
      copy_elements(to.select(0, at / row), at % row, values.narrow(0, done, count));
    }
  }
}

void copy_piece(const at::Tensor& to, int64_t first, const at::Tensor& values) {
  if (!to.is_cpu()) {
    // Either copy from the host blocks, so the ring's slot is free afterwards. The device converts and rearranges.
    copy_elements(to, first, to.is_contiguous() && to.dtype() == values.dtype() ? values : values.to(to.device()));
    return;
  }
  // For a larger copy ATen would start a team of threads under each reader.
  for (int64_t done = 0; done < values.numel(); done += at::internal::GRAIN_SIZE) {
    copy_elements(to, first + done, values.slice(0, done, done + at::internal::GRAIN_SIZE));
  }
}

std::vector<float> floats_of(const at::Tensor& tensor) {
  const at::Tensor floats = tensor.to(at::kFloat);
  return {floats.const_data_ptr<float>(), floats.const_data_ptr<float>() + floats.numel()};
}

// Writes the values of whole blocks, which start at a stored tensor's element `first`.
using Decoder = std::function<void(std::span<const char> blocks, int64_t first, std::span<float> values)>;

Decoder decoder_for(const weights::Source& source) {
  const StoredTensor& stored = *source.tensor;
  if (!source.scale) {
    return [&stored](std::span<const char> blocks, int64_t, std::span<float> values) {
      weights::unpack(*stored.type, blocks, values.data());
    };
  }
  const weights::Scale& scale = *source.scale;
  const at::Tensor factors = at::empty(scale.tensor.shape, type_of(scale.tensor));
  scale.tensor.read(0, scale.tensor.bytes, static_cast<char*>(factors.data_ptr()));
  return [&stored, &scale, factors = floats_of(factors),
          table = floats_of(at::arange(256).to(at::kByte).view(type_of(stored)))](
             std::span<const char> bytes, int64_t first, std::span<float> values) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = table[static_cast<uint8_t>(bytes[i])];
    weights::apply_scale(stored, scale, factors, first, values);
  };
}

weights::Transfer decoding_transfer(const weights::Source& source, const at::Tensor& to) {
  const weights::ElementType& type = *source.tensor->type;
  // Few enough to stay in the CPU's cache, or enough to be worth a copy to a device.
  const int64_t values_at_once = to.is_cpu() ? 1 << 15 : 1 << 20;
  return {source.tensor, nullptr,
          [=, decode = decoder_for(source), stream = stream_for(to)](uint64_t first, std::span<char> piece) {
            set_up_aten_on_this_thread();
            const c10::InferenceMode mode;
            const c10::OptionalStreamGuard guard(stream);
            const int64_t width = type.bits / 8;
            const int64_t blocks = std::ssize(piece) / width;
            const int64_t step = std::min(blocks, values_at_once / type.block);
            const at::Tensor buffer = at::empty({step * type.block}, at::kFloat);
            for (int64_t done = 0; done < blocks; done += step) {
              const int64_t count = std::min(step, blocks - done);
              const int64_t element = (static_cast<int64_t>(first) / width + done) * type.block;
              const at::Tensor values = buffer.narrow(0, 0, count * type.block);
              decode(piece.subspan(done * width, count * width), element,
                     std::span(values.data_ptr<float>(), values.numel()));
              copy_piece(to, element, values);
            }
          }};
}

}  // namespace

Type type_of(const StoredTensor& tensor) {
  for (const auto& [name, type] : kTypes) {
    if (name == tensor.type->name) return type;
  }
  tensor.fail("torch has no dtype for " + std::string(tensor.type->name));
}

Type type_of(const weights::Source& source) {
  return source.form == Form::Bytes ? Type::Byte : type_of(*source.tensor);
}

weights::ElementType element_type_of(Type type) {
  const int bits = static_cast<int>(8 * c10::elementSize(type));
  for (const auto& [name, known] : kTypes) {
    if (known == type) return {name, bits, weights::element_type(name)->kind};
  }
  return {c10::toString(type), bits, c10::isComplexType(type) ? weights::Kind::Complex : weights::Kind::Packed};
}

std::optional<c10::Stream> stream_for(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device());
}

bool is_laid_out_as(const weights::Source& source, const at::Tensor& tensor) {
  return source.form != Form::Decoded && tensor.is_contiguous() && tensor.scalar_type() == type_of(source) &&
         !tensor.is_conj() && !tensor.is_neg();
}

weights::Transfer transfer_to(const weights::Source& source, const at::Tensor& to) {
  const StoredTensor& stored = *source.tensor;
  if (at::has_internal_overlap(to) == at::MemOverlap::Yes) {
    stored.fail("the model's tensor is an expanded one, which cannot hold a value for each element");
  }
  if (source.form == Form::Decoded) return decoding_transfer(source, to);
  if (to.is_cpu() && is_laid_out_as(source, to)) return {&stored, static_cast<char*>(to.data_ptr())};
  return {&stored, nullptr,
          [to, type = type_of(source), stream = stream_for(to)](uint64_t first, std::span<char> piece) {
            set_up_aten_on_this_thread();
            const c10::InferenceMode mode;
            const c10::OptionalStreamGuard guard(stream);
            const size_t width = c10::elementSize(type);
            const auto count = static_cast<int64_t>(piece.size() / width);
            copy_piece(to, static_cast<int64_t>(first / width), at::from_blob(piece.data(), {count}, type));
          }};
}

}  // namespace respool
