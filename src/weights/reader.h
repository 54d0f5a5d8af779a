#pragma once

#include <functional>
#include <span>

#include "weights/stored_tensor.h"

namespace respool::weights {

struct Transfer {
  const StoredTensor* tensor = nullptr;
  // Host memory that takes the bytes as they are stored. If it is null, they pass through the ring to `deliver`.
  char* address = nullptr;
  // Takes whole elements or blocks, starting at the tensor's byte `first`, and is done with them when it returns.
  // Several threads call it at once, for different pieces.
  std::function<void(uint64_t first, std::span<char> piece)> deliver;
};

// (bytes done, bytes in all). Called on the caller's thread, first with none done and last with all. May throw.
using Progress = std::function<void(uint64_t, uint64_t)>;

// Reads in pieces on `threads` threads, each of which owns an equal part of `ring`: so much memory is all that it
// needs, whatever the tensors' sizes. After an exception, from any side, no thread is left running.
void read_tensors(std::span<const Transfer> transfers, std::span<char> ring, int threads, const Progress& progress);

}  // namespace respool::weights
