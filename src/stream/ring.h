#pragma once

#include <functional>
#include <map>
#include <optional>

#include "stream/forecast.h"

namespace respool::stream {

// Who is where in the part of the arena that streamed weights pass through. It is written round and round.
class Ring {
 public:
  void reset(int64_t bytes) {
    bytes_ = bytes;
    head_ = 0;
    slots_.clear();
  }

  int64_t bytes() const { return bytes_; }

  // Where the next weight goes, or nothing if an occupant that `stays` is there. With `skips` it looks beyond those.
  std::optional<int64_t> find(int64_t bytes, const std::function<bool(WeightId)>& stays, bool skips) const;

  // The weights that one at this offset would evict.
  std::vector<WeightId> occupants(int64_t offset, int64_t bytes) const;

  void put(WeightId weight, int64_t offset, int64_t bytes) {
    head_ = offset + bytes;
    slots_[head_] = {weight, offset};
  }

  void remove(int64_t offset) { slots_.erase(slots_.upper_bound(offset)); }

 private:
  struct Slot {
    WeightId weight;
    int64_t offset;
  };

  int64_t bytes_ = 0;
  int64_t head_ = 0;
  std::map<int64_t, Slot> slots_;  // by their ends
};

}  // namespace respool::stream
