#include "engine/aten/recording.h"

#include "engine/aten/tensors.h"

namespace respool {

std::optional<Site> difference(const Recording& a, const Recording& b) {
  if (const auto op = first_difference(a.tape, b.tape)) {
    return b.tape.ops.empty() ? Site{} : b.tape.ops[std::min(*op, b.tape.ops.size() - 1)].site;
  }
  for (size_t i = 0; i < a.sources.size(); ++i) {
    const ExternalBuffer& x = a.sources[i];
    const ExternalBuffer& y = b.sources[i];
    if (x.state != y.state || x.address != y.address) return y.first_use;
    const int64_t bytes = a.tape.buffers[i].bytes;
    if (x.constant && !same_bits(bytes_of(x.constant, 0, bytes), bytes_of(y.constant, 0, bytes))) return y.first_use;
  }
  return std::nullopt;
}

}  // namespace respool
