#pragma once

#include <c10/core/Stream.h>
#include <c10/util/FunctionRef.h>

#include <array>
#include <mutex>
#include <optional>

#include "cuda/driver.h"
#include "engine/replay/memory_pools.h"
#include "plan/plan.h"

namespace respool {

// The streams on which a device's graphs are captured. Graphs share these streams' cuBLAS workspaces and their
// model's scratch, so on one device they take turns.
class CaptureStreams {
 public:
  static CaptureStreams& of(Device device);

  // Held while capturing, and while launching a graph and copying in and out of it. Never wait for it with the GIL.
  std::recursive_mutex mutex;

  cuda::Stream native(int index) const { return streams_[index]; }
  c10::Stream stream(int index) const;
  // Never captured. A `ChunkPool` allocates and frees on it.
  c10::Stream memory_stream() const;

  // Has cuBLAS allocate its workspaces for this thread's first `count` streams where they stay valid for any graph,
  // even after torch.compile tells torch to free them.
  void pin_workspaces(int count, MemoryPools& pools) const;

  // Bracket a graph's turn on the caller's stream. They order it after the last turn if that was on another stream.
  void begin_turn(cuda::Stream stream);
  void end_turn(cuda::Stream stream);
  // Has the memory stream wait for every turn so far. It needs no lock.
  void order_memory_after_turns() const;

 private:
  explicit CaptureStreams(Device device);

  Device device_;
  std::array<cuda::Stream, kMaxStreams> streams_{};
  cuda::Stream memory_stream_ = cuda::create_stream();
  cuda::Event last_turn_;
  std::optional<cuda::Stream> last_stream_;
};

// Routes this thread's allocations to a pool for a scope.
void with_pool(MemoryPool& pool, c10::function_ref<void()> body);

}  // namespace respool
