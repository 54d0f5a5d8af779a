#include "kernels/cuda/copy.h"

#include <utility>

#include "cuda/kernel_cache.h"
#include "tape/view.h"

namespace respool {
namespace {

constexpr std::string_view kCopySource =
#include "embedded/copy.cuh.inc"
    ;
constexpr unsigned kCopyThreads = 256;
constexpr int64_t kCopyBytesPerBlock = 1 << 14;
constexpr int64_t kLargestSharedCopy = 8 << 20;

}  // namespace

std::string_view cuda_copy_source() { return kCopySource; }

std::shared_ptr<cuda::Module> CudaCopies::kernel(int device) {
  try {
    return cuda::load_kernels({std::string(kCopySource)}, device)[0];
  } catch (const cuda::Error&) {
    return nullptr;
  }
}

void CudaCopies::add(char* to, const char* from, int64_t bytes) {
  if (!kernel_ || bytes > kLargestSharedCopy || bytes == 0) return cuda::copy(to, from, bytes, stream_);
  if (count_ == waiting_.size()) flush();
  const int64_t end = (count_ == 0 ? 0 : waiting_[count_ - 1].end_block) + divide_up(bytes, kCopyBytesPerBlock);
  waiting_[count_++] = {to, from, static_cast<uint32_t>(bytes), static_cast<uint32_t>(end)};
}

void CudaCopies::flush() {
  const size_t count = std::exchange(count_, 0);
  if (count == 0) return;
  void* parameter = waiting_.data();
  cuda::launch(*kernel_, waiting_[count - 1].end_block, kCopyThreads, 0, stream_, &parameter, false);
}

}  // namespace respool
