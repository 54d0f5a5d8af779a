#pragma once

namespace respool {

// While it lives, each call of a C function or a class, and each use of a tensor's properties and items, goes through
// this thread's ScriptWriter. That is above torch's argument parser, which skips a slice that happens to be whole, and
// needs no function mode, which would turn off fast paths. On other threads it only unwraps tracked numbers.
//
// It must lie within a Tracer's run, under whose hooks the interpreter takes no shortcut to a C function.
class Interception {
 public:
  Interception();
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;
  ~Interception();

  // There can be one at a time in a process.
  static bool is_taken();
};

}  // namespace respool
