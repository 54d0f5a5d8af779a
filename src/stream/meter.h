#pragma once

#include <cstdint>

namespace respool::stream {

// Tells what takes a device's memory besides the arena.
class Meter {
 public:
  struct Reading {
    int64_t live = 0;  // in tensors
    int64_t held = 0;  // by their allocator, which keeps what they free
  };

  virtual ~Meter() = default;

  // Bracket a call, on its thread.
  virtual void begin() {}
  virtual void end() {}

  virtual Reading read() = 0;
  // Has the allocator give back what it can.
  virtual void trim() = 0;
  // What the driver has handed out, to any process, or 0 if there is none. It is slow.
  virtual int64_t in_use() = 0;
  // What to leave free for that which cannot be foreseen, such as the code of a kernel that is yet to run.
  virtual int64_t margin(int64_t weight_bytes) const = 0;
};

}  // namespace respool::stream
