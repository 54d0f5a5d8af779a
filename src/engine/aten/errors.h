#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <exception>
#include <string>

#include "base/stopwatch.h"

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

// Handles signals now and then during a run, in a small share of its time: that may have to wait for Python's lock.
class SignalPoll {
 public:
  void operator()() {
    if (!handle_signals) return;
    const double start = clock_.microseconds();
    if (start < next_) return;
    handle_signals();
    const double end = clock_.microseconds();
    next_ = end + std::max(kInterval, kRunTimePerPoll * (end - start));
  }

 private:
  static constexpr double kInterval = 1000;  // microseconds
  static constexpr double kRunTimePerPoll = 20;

  Stopwatch clock_;
  double next_ = kInterval;
};

}  // namespace respool
