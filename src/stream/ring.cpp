#include "stream/ring.h"

namespace respool::stream {

std::optional<int64_t> Ring::find(int64_t bytes, const std::function<bool(WeightId)>& stays, bool skips) const {
  bool wrapped = false;
  for (int64_t offset = head_;;) {
    if (offset + bytes > bytes_) {
      if (wrapped || bytes > bytes_) return std::nullopt;
      wrapped = true;
      offset = 0;
    }
    auto slot = slots_.upper_bound(offset);
    const auto is_in_the_way = [&] { return slot != slots_.end() && slot->second.offset < offset + bytes; };
    while (is_in_the_way() && !stays(slot->second.weight)) ++slot;
    if (!is_in_the_way()) return offset;
    if (!skips) return std::nullopt;
    offset = slot->first;
  }
}

std::vector<WeightId> Ring::occupants(int64_t offset, int64_t bytes) const {
  std::vector<WeightId> found;
  for (auto slot = slots_.upper_bound(offset); slot != slots_.end() && slot->second.offset < offset + bytes; ++slot) {
    found.push_back(slot->second.weight);
  }
  return found;
}

}  // namespace respool::stream
