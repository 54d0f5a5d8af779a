#include "stream/placement.h"

#include <algorithm>
#include <bit>
#include <map>

namespace respool::stream {
namespace {

// The ring has room for this many typical weights beyond the one in use, but for no more than a share of the model.
constexpr int64_t kTypicalAhead = 4;
constexpr int64_t kShareAhead = 16;

struct Sizes {
  int64_t total = 0;
  int64_t largest = 0;
  int64_t typical = 0;  // half of the bytes are in weights of at most this size

  int64_t ahead() const { return std::min(kTypicalAhead * typical, total / kShareAhead); }
};

Sizes sizes_of(std::span<const Candidate> candidates) {
  std::vector<int64_t> sorted;
  Sizes sizes;
  for (const Candidate& candidate : candidates) {
    sorted.push_back(candidate.bytes);
    sizes.total += candidate.bytes;
  }
  std::sort(sorted.begin(), sorted.end());
  int64_t below = 0;
  for (const int64_t bytes : sorted) {
    if (2 * below < sizes.total) sizes.typical = bytes;
    below += bytes;
    sizes.largest = bytes;
  }
  return sizes;
}

// Keeps the weights that a link of this rate, in bytes for each unit of work, would not deliver in time.
std::vector<size_t> late_at(double rate, std::span<const Candidate> candidates, std::span<const size_t> tier,
                            int64_t ring) {
  std::vector<size_t> late;
  double delivered = 0;
  for (const size_t i : tier) {
    const auto bytes = static_cast<double>(candidates[i].bytes);
    delivered = std::min(delivered + rate * candidates[i].work, static_cast<double>(ring));
    if (delivered >= bytes) {
      delivered -= bytes;
    } else {
      late.push_back(i);
    }
  }
  return late;
}

// The late ones at the lowest rate at which they fit.
std::vector<size_t> spread(std::span<const Candidate> candidates, std::span<const size_t> tier, int64_t room,
                           int64_t ring) {
  double low = 0;
  double high = 0;
  for (const size_t i : tier) high = std::max(high, 2 * static_cast<double>(candidates[i].bytes) / candidates[i].work);
  std::vector<size_t> best;
  for (int round = 0; round < 32; ++round) {
    const double rate = (low + high) / 2;
    std::vector<size_t> late = late_at(rate, candidates, tier, ring);
    int64_t bytes = 0;
    for (const size_t i : late) bytes += candidates[i].bytes;
    (bytes <= room ? high : low) = rate;
    if (bytes <= room) best = std::move(late);
  }
  return best;
}

// Weights over `largest_streamed` stay, whatever that takes.
Placement place_with(std::span<const Candidate> candidates, int64_t capacity, int64_t largest_streamed, int64_t ring) {
  Placement placement{std::vector<bool>(candidates.size()), ring};
  const auto keep = [&](size_t i) {
    placement.resident[i] = true;
    placement.bytes += candidates[i].bytes;
  };
  std::map<int, std::vector<size_t>, std::greater<>> tiers;
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (candidates[i].bytes > largest_streamed) {
      keep(i);
    } else {
      tiers[static_cast<int>(std::bit_width(static_cast<uint64_t>(candidates[i].uses)))].push_back(i);
    }
  }
  for (const auto& [level, tier] : tiers) {
    if (level > 0) {
      for (const size_t i : spread(candidates, tier, capacity - placement.bytes, ring)) keep(i);
    }
    for (const size_t i : tier) {
      if (!placement.resident[i] && placement.bytes + candidates[i].bytes <= capacity) keep(i);
      if (!placement.resident[i]) placement.traffic += candidates[i].bytes * candidates[i].uses;
    }
  }
  return placement;
}

}  // namespace

int64_t smallest_ring(std::span<const Candidate> candidates, int64_t together) {
  const Sizes sizes = sizes_of(candidates);
  return std::min(std::max(sizes.largest, together) + std::min(kStaging, sizes.ahead()), sizes.total);
}

int64_t ring_for(std::span<const Candidate> candidates, int64_t together) {
  const Sizes sizes = sizes_of(candidates);
  return std::min(std::max(sizes.largest, together) + sizes.ahead(), sizes.total);
}

Placement place(std::span<const Candidate> candidates, int64_t capacity, int64_t together) {
  const Sizes sizes = sizes_of(candidates);
  if (sizes.total <= capacity) return {std::vector<bool>(candidates.size(), true), sizes.total};
  const int64_t ring = std::clamp(capacity, smallest_ring(candidates, together), ring_for(candidates, together));
  Placement plain = place_with(candidates, capacity, sizes.largest, ring);

  // A giant, such as an embedding, takes as much room in the ring as it would for itself.
  int64_t ordinary = 0;
  for (const Candidate& candidate : candidates) {
    if (candidate.bytes <= kTypicalAhead * sizes.typical) ordinary = std::max(ordinary, candidate.bytes);
  }
  Placement other = place_with(candidates, capacity, ordinary, std::max(ordinary, together) + sizes.ahead());
  return other.bytes <= capacity && other.traffic < plain.traffic ? other : plain;
}

}  // namespace respool::stream
