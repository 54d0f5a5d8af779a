#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace respool::stream {

// What the activations of a call go by.
struct CallSize {
  bool grad = false;
  std::vector<int64_t> tensors;  // the count of elements of each argument
  int64_t bytes = 0;             // of those on the device
};

// The memory that the calls of one module have needed.
class Needs {
 public:
  struct Estimate {
    std::optional<int64_t> bytes;  // nothing if no call has been like this one
    bool is_close = false;         // so much like it that measuring it would tell nothing new
    bool is_measured = false;
  };

  Estimate estimate(const CallSize& size) const;
  void note(const CallSize& size, int64_t bytes);

 private:
  std::vector<std::pair<CallSize, int64_t>> known_;  // the oldest first
};

}  // namespace respool::stream
