#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <string>

namespace respool {

// The first line of an error's message.
inline std::string summary_of(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

// The caller's wish to stop, such as Ctrl-C, on its way through the engine. It is no std::exception, since the engine
// takes those for the failure of a plan and carries on.
struct Interrupt {
  std::exception_ptr error;
};

// Called while an op's exception is being handled, to throw another in its place. An op's kernel may be written in
// Python, whose errors only the layer above can read.
inline void (*translate_op_error)() = nullptr;

// Runs the handlers of the signals that have come, and throws what one of them raises as an Interrupt.
inline void (*handle_signals)() = nullptr;

}  // namespace respool
