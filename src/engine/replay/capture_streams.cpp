#include "engine/replay/capture_streams.h"

#include <c10/core/StreamGuard.h>

#include <map>

#include "engine/aten/blas_workspaces.h"
#include "engine/aten/tensors.h"

namespace respool {

CaptureStreams& CaptureStreams::of(Device device) {
  static std::mutex mutex;
  static std::map<int, CaptureStreams*> all;  // never destroyed: the driver may be gone by then
  const std::lock_guard lock(mutex);
  CaptureStreams*& streams = all[device.index];
  if (!streams) {
    cuda::use_device(device.index);
    streams = new CaptureStreams(device);
  }
  return *streams;
}

CaptureStreams::CaptureStreams(Device device) : device_(device) {
  for (cuda::Stream& stream : streams_) stream = cuda::create_stream();
}

c10::Stream CaptureStreams::stream(int index) const { return torch_stream(device_, streams_[index]); }

c10::Stream CaptureStreams::memory_stream() const { return torch_stream(device_, memory_stream_); }

void CaptureStreams::pin_workspaces(int count, MemoryPools& pools) const {
  with_pool(*pools.permanent(device_.index), [&] {
    for (int index = 0; index < count; ++index) {
      const c10::StreamGuard guard(stream(index));
      allocate_kept_blas_workspaces(device_);
      cuda::synchronize(streams_[index]);
    }
  });
}

void CaptureStreams::begin_turn(cuda::Stream stream) {
  if (last_stream_ && *last_stream_ != stream) last_turn_.block(stream);
}

void CaptureStreams::end_turn(cuda::Stream stream) {
  last_turn_.record(stream);
  last_stream_ = stream;
}

void CaptureStreams::order_memory_after_turns() const {
  const cuda::DeviceScope scope(device_.index);
  last_turn_.block(memory_stream_);
}

void with_pool(MemoryPool& pool, c10::function_ref<void()> body) {
  pool.begin();
  try {
    body();
  } catch (...) {
    pool.end();
    throw;
  }
  pool.end();
}

}  // namespace respool
