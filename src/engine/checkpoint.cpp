#include "engine/checkpoint.h"

#include <algorithm>
#include <mutex>

#include "engine/tensors.h"

namespace respool {
namespace {

at::Tensor state_of(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

}  // namespace

Checkpoint::Checkpoint(Frame& frame, const std::vector<BufferId>& buffers,
                       const std::vector<at::Generator>& generators) {
  for (BufferId buffer : buffers) {
    const at::Tensor bytes = frame.bytes(buffer);
    memory_.emplace_back(bytes, bytes.clone());
  }
  for (const at::Generator& generator : generators) generators_.emplace_back(generator, state_of(generator));
}

void Checkpoint::restore() const {
  for (const auto& [bytes, copy] : memory_) bytes.copy_(copy);
  for (auto [generator, state] : generators_) {
    const std::lock_guard lock(generator.mutex());
    generator.set_state(state);
  }
}

bool Checkpoint::is_current() const {
  return std::all_of(memory_.begin(), memory_.end(), [](const auto& m) { return same_bits(m.first, m.second); }) &&
         std::all_of(generators_.begin(), generators_.end(),
                     [](const auto& g) { return same_bits(state_of(g.first), g.second); });
}

}  // namespace respool
