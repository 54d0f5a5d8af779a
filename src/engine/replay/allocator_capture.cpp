#include "engine/replay/allocator_capture.h"

#include <torch/version.h>

#include <stdexcept>

#include "engine/aten/tensors.h"

#define RESPOOL_MARKS_CAPTURES (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 13)
#if RESPOOL_MARKS_CAPTURES && __has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && __has_include(<crt/host_defines.h>)
#define RESPOOL_HAS_ALLOCATOR_HEADER
#include <c10/cuda/CUDACachingAllocator.h>
#endif

namespace respool {
namespace {

// The calls are virtual, so they need no link to torch's CUDA libraries.
void mark_capture([[maybe_unused]] Device device, [[maybe_unused]] bool begins) {
#if defined(RESPOOL_HAS_ALLOCATOR_HEADER)
  auto& allocator = static_cast<c10::cuda::CUDACachingAllocator::CUDAAllocator&>(allocator_of(device));
  begins ? allocator.markCaptureBegin(device.index) : allocator.markCaptureEnd(device.index);
#elif RESPOOL_MARKS_CAPTURES
  throw std::runtime_error(
      "the engine was built without CUDA's headers: set CUDA_HOME and run `respool build --force`");
#endif
}

}  // namespace

AllocatorCapture::AllocatorCapture(Device device) : device_(device) { mark_capture(device_, true); }

AllocatorCapture::~AllocatorCapture() { mark_capture(device_, false); }

}  // namespace respool
