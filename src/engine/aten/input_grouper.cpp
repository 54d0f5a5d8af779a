#include "engine/aten/input_grouper.h"

#include <algorithm>
#include <numeric>

namespace respool {
namespace {

// As much of an address as kernels go by. MKL's results depend on the offset within a cache line, and cuBLAS picks
// kernels by the largest power of two, up to 256.
int64_t alignment_class(const Input& input) {
  const auto address = reinterpret_cast<uintptr_t>(input.address());
  const uintptr_t period = input.storage.device().is_cpu() ? 64 : 256;
  return static_cast<int64_t>(address % 64 != 0 ? address % 64 : std::gcd(address, period));
}

}  // namespace

void InputGrouper::add(const at::Tensor& tensor, bool in_object) {
  const int64_t item = tensor.element_size();
  int64_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.sizes()[d] - 1) * tensor.strides()[d];
  const int64_t begin = tensor.storage_offset() * item;
  const int64_t end = tensor.numel() == 0 ? begin : begin + (last + 1) * item;
  // Sums of integers, and a single number, come out the same at any address. Such inputs are often slices that move.
  const bool address_matters = (tensor.is_floating_point() || tensor.is_complex()) && end - begin > item;

  const auto shared =
      inputs_.begin() + static_cast<ptrdiff_t>(storages_.number_of(tensor.storage().unsafeGetStorageImpl()));
  places_.push_back({shared - inputs_.begin(), begin});
  if (shared == inputs_.end()) {
    inputs_.push_back(
        {tensor.storage(), begin, end - begin, address_matters ? 0 : static_cast<int32_t>(item), in_object});
    return;
  }
  const int64_t shared_end = std::max(end, shared->base + shared->bytes);
  shared->base = std::min(begin, shared->base);
  shared->bytes = shared_end - shared->base;
  shared->alignment = 0;
}

std::vector<Input> InputGrouper::finish(std::vector<int64_t>& key) {
  for (Input& input : inputs_) {
    const bool is_pinned_down = input.alignment == 0;
    key.push_back(is_pinned_down ? alignment_class(input) : 0);
    const auto address = reinterpret_cast<uintptr_t>(input.address());
    input.alignment =
        static_cast<int32_t>(std::gcd(address, static_cast<uintptr_t>(is_pinned_down ? 16 : input.alignment)));
    key.push_back(input.alignment);
  }
  for (const auto& [input, begin] : places_) key.insert(key.end(), {input, begin - inputs_[input].base});
  return std::move(inputs_);
}

}  // namespace respool
