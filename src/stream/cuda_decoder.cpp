#include "stream/cuda_decoder.h"

#include <algorithm>

#include "base/effort.h"
#include "base/scoped.h"
#include "cuda/kernel_cache.h"
#include "cuda/memory.h"
#include "stream/codec.h"

namespace respool::stream {

std::string_view cuda_decoder_source() {
  return
#include "embedded/decode.cuh.inc"
      ;
}

bool CudaDecoder::prepare() {
  std::call_once(prepared_, [&] {
    const Scoped beside_calls(thread_effort(), Effort::Background);
    try {
      const cuda::DeviceScope scope(device_);
      cuda::ignore_others_captures();
      kernel_ = cuda::load_kernels({std::string(cuda_decoder_source())}, device_)[0];
    } catch (const std::exception&) {  // weights then stay plain
    }
  });
  return kernel_ != nullptr;
}

void CudaDecoder::decode(char* to, const Compressed& from, cuda::Stream stream) {
  constexpr unsigned kThreads = 512;
  const auto slot_bytes = static_cast<int64_t>(staging_.size() / slots_.size() / 256 * 256);
  const std::vector<int64_t>& offsets = from.offsets();
  for (size_t first = 0, count = 0; first + 1 < offsets.size(); first += count) {
    std::array<uint32_t, 512> in_slot{};
    for (count = 0; count < in_slot.size() && first + count + 1 < offsets.size(); ++count) {
      if (offsets[first + count + 1] - offsets[first] > slot_bytes) break;
      in_slot[count] = offsets[first + count] - offsets[first];
    }
    const size_t index = next_slot_++ % slots_.size();
    Slot& slot = slots_[index];
    char* chunks = staging_.data() + index * slot_bytes;
    slot.emptied.block(copies_);
    cuda::upload(chunks, from.data() + offsets[first], offsets[first + count] - offsets[first], copies_);
    slot.filled.record(copies_);
    slot.filled.block(stream);
    const auto done = static_cast<int64_t>(first) * kChunkBytes;
    char* target = to + done;
    auto values = static_cast<uint32_t>(std::min<int64_t>(from.raw_bytes() - done, INT32_MAX) / 2);
    std::array<void*, 4> parameters{&chunks, &target, &values, in_slot.data()};
    cuda::launch(*kernel_, count, kThreads, 0, stream, parameters.data(), false);
    slot.emptied.record(stream);
  }
}

}  // namespace respool::stream
