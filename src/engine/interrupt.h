#pragma once

#include <exception>

namespace respool {

// The caller's wish to stop, such as Ctrl-C, on its way through the engine. It is no std::exception, since the engine
// takes those for the failure of a plan and carries on.
struct Interrupt {
  std::exception_ptr error;
};

// Called while an op's exception is being handled, to throw another in its place. An op's kernel may be written in
// Python, whose errors only the layer above can read.
inline void (*translate_op_error)() = nullptr;

}  // namespace respool
