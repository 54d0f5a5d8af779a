#pragma once

#include <cstdint>
#include <span>
#include <vector>

// Chooses which weights stay on the device.
namespace respool::stream {

struct Candidate {
  int64_t bytes = 0;
  int64_t uses = 0;  // lately
  double work = 0;   // the time of one use, in any unit
};

struct Placement {
  std::vector<bool> resident;  // by candidate
  int64_t bytes = 0;           // of those, and of the ring that the others pass through
  int64_t traffic = 0;         // the bytes that those uses would upload
};

inline constexpr int64_t kStaging = 32 << 20;  // the most

// The least that all of these can stream through: the largest, or what one op takes `together` if that is more, and
// the staging.
int64_t smallest_ring(std::span<const Candidate> candidates, int64_t together = 0);

// That with room for the next weights to arrive meanwhile, which comes before any stays.
int64_t ring_for(std::span<const Candidate> candidates, int64_t together = 0);

// The candidates come in the order of their first use, then the unused ones, most worth keeping first. The most used
// stay. Among equals, the streamed ones are spread over the work so that their uploads hide behind it.
// If `capacity` is less than the smallest ring, the result has that ring.
Placement place(std::span<const Candidate> candidates, int64_t capacity, int64_t together = 0);

}  // namespace respool::stream
