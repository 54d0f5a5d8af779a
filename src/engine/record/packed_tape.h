#pragma once

#include <memory>

#include "engine/aten/aten_call.h"
#include "engine/aten/recording.h"

namespace respool {

// Holds a recording's ops and constants in a few long arrays while the model runs.
//
// An op is a dozen small allocations. glibc serves those from the scraps that it cuts off a tensor's block to align it,
// and needs the room of the scraps again for the next tensor of that size. So while they last, the freed block fits no
// such tensor, and the heap grows by the sum of all activations.
class PackedTape {
 public:
  PackedTape();
  ~PackedTape();

  void add_op(Op op, AtenCall call);
  void add_constant(BufferId buffer, c10::Storage constant);

  // Appends the ops, gives the constants to their sources, and is then empty.
  void unpack_into(Recording& recording);

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

}  // namespace respool
