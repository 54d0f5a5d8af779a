#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>

namespace respool::stream {

inline constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

inline int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

// A stream on which the device computes.
using Stream = void*;
// A point in a stream's work, or in that of the uploads. Null has always passed.
using Event = std::shared_ptr<void>;

class Compressed;

// A device as streaming sees it: one arena of memory, and uploads that run in order beside the computation.
// Any thread may call it.
class Link {
 public:
  virtual ~Link() = default;

  // The arena keeps its address and its first bytes when it is resized. Nothing may be using what is cut off.
  virtual char* arena() const = 0;
  virtual int64_t granule() const = 0;
  // Resizes the arena to a multiple of the granule. Returns the new size, which is less if the device is full.
  virtual int64_t resize(int64_t bytes) = 0;

  // Lets whole pages of the host be uploaded at the link's rate. False if the system refuses.
  virtual bool pin(char* address, int64_t bytes) = 0;
  virtual void unpin(char* address, int64_t bytes) = 0;

  virtual Event upload(char* to, const char* from, int64_t bytes) = 0;
  // Gets ready for compressed weights, which may take a moment. False if it cannot take them.
  virtual bool prepare_decoder() { return true; }
  // Where they arrive before they are decoded: a part of the arena, or nothing. No upload may be under way.
  virtual void set_staging(std::span<char> /*staging*/) {}
  // From pinned memory, through the staging, to an address that is a multiple of 16. One thread at a time.
  virtual Event decode(char* to, const Compressed& from) = 0;
  // Copies within the arena, in the order of the uploads. The two ranges do not overlap.
  virtual Event move(char* to, const char* from, int64_t bytes) = 0;
  // Copies to the host, after the stream's work so far. Returns when the bytes are there.
  virtual void download(char* to, const char* from, int64_t bytes, Stream queue) = 0;

  virtual Event mark(Stream queue) = 0;
  virtual void delay_uploads(const Event& until) = 0;
  virtual void delay_queue(Stream queue, const Event& until) = 0;
  // Blocks this thread until the event has passed.
  virtual void wait(const Event& mark) = 0;
};

// What tests can make go wrong on the CPU.
struct LinkFaults {
  std::chrono::microseconds delay{0};  // of each upload, during which its destination holds NaNs
  int64_t pin_limit = kUnlimited;
};

// The arena can grow to `most_bytes`. On the CPU a thread does the uploads, and what lies beyond the arena faults.
std::unique_ptr<Link> make_cpu_link(int64_t most_bytes, LinkFaults faults = {});
std::unique_ptr<Link> make_cuda_link(int device, int64_t most_bytes);

}  // namespace respool::stream
