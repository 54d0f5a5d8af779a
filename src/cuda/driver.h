#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>

#include "cuda/library.h"

// The few calls of the CUDA driver that respool needs. Each throws cuda::Error on failure.
namespace respool::cuda {

using Stream = struct CUstream_st*;
using Function = struct CUfunc_st*;

// Makes the device's primary context current on this thread, as the runtime does on a thread's first call.
void use_device(int device);

// As `use_device`, for a scope: the thread then has the context that it had, or none.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  void* outer_ = nullptr;
};

// Throws for any status of the driver's but success. `doing` completes "CUDA error while".
void check(int status, const char* doing);

// 90 for compute capability 9.0.
int architecture(int device);
std::string device_name(int device);
int64_t free_bytes(int device);

struct Limits {
  int architecture;
  int processors;
  int shared_bytes;  // the most that a block can have
};
Limits limits(int device);

// A matrix of 16-bit values with dense rows, which is copied in boxes of rows and of slabs of 64 columns.
struct MatrixShape {
  int64_t rows;
  int64_t columns;
  int64_t row_bytes;
  int box_rows;
  int box_slabs;  // 1 if the columns end inside a slab
};

// What TMA needs to know of a matrix.
struct alignas(64) TensorMap {
  std::array<uint64_t, 16> words;
};
TensorMap map_matrix(void* address, const MatrixShape& shape);

// From now on this thread's allocations and waits do not break a capture that another thread has open.
void ignore_others_captures();

// A cubin or PTX in the current context, and its one kernel. Destroying this does not unload it.
struct Module {
  Module(const std::string& cubin, const char* name);

  // No launch of the kernel may be in flight, or in a graph.
  void unload() const;

  void* handle = nullptr;
  Function function = nullptr;
  std::atomic<bool> in_foreign_graph = false;  // a capture that was not a `Capture` has seen a launch of it
};

// Synchronises the current context. Returns false at once while a `Capture` is open, which synchronising would break.
bool try_to_drain();

// Waits until no other thread has a `Capture` open, and keeps them from opening one. CUDA fails a synchronisation of
// the whole device during a capture.
std::unique_lock<std::shared_mutex> hold_off_captures();

// Whether the device has programmatic dependent launch: a kernel can be launched, also in a graph, while the one before
// it on its stream is ending.
bool can_launch_early(int device);

// A launch with more than 48 KiB of shared memory needs this first.
void allow_shared_bytes(Function function, unsigned bytes);

// A kernel that is launched `early` must itself wait for the one before it.
void launch(Module& module, unsigned blocks, unsigned threads, unsigned shared_bytes, Stream stream, void** parameters,
            bool early);
void copy(void* to, const void* from, size_t bytes, Stream stream);
void synchronize(Stream stream);

// Memory for one stream's use, which goes back to the system and not to a cache. Null if there is none.
std::shared_ptr<char> allocate_on(Stream stream, size_t bytes);

// A stream that does not wait for the default one. It lives as long as the process.
Stream create_stream(bool is_urgent = false);
bool is_capturing(Stream stream);

class Event {
 public:
  explicit Event(bool is_timed = false);
  double microseconds_since(const Event& start) const;
  void record(Stream stream);
  void block(Stream waiter) const;
  void synchronize() const;

 private:
  std::shared_ptr<struct CUevent_st> event_;
};

// A captured graph, ready to launch.
class Graph {
 public:
  void launch(Stream stream) const;

 private:
  friend class Capture;
  std::shared_ptr<struct CUgraphExec_st> exec_;
};

// Captures what is issued to a stream. If it is destroyed unfinished, the capture is ended and thrown away.
class Capture {
 public:
  explicit Capture(Stream stream);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  Graph finish();

 private:
  std::shared_lock<std::shared_mutex> no_draining_;
  Stream stream_;
  bool open_ = true;
};

// Throws with the cause if the driver cannot be used.
void require_driver();

}  // namespace respool::cuda
