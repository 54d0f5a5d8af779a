#pragma once

#include "base/stopwatch.h"
#include "engine/launch/state_backup.h"

namespace respool {

// Handles signals now and then during a run, in a small share of its time: that may have to wait for Python's lock.
//
// A handler must not work on tensors that the run has half written, since undoing the run would then undo the handler.
// So the run is undone before a handler's first op.
class SignalPoll {
 public:
  // A script has no frame.
  SignalPoll(StateBackup& backup, Frame* frame) : backup_(backup), frame_(frame) {}

  // False if the run has been undone. Throws what a handler raises as an Interrupt.
  bool operator()() { return clock_.microseconds() < next_ || poll(); }

 private:
  static constexpr double kInterval = 1000;  // microseconds

  bool poll();

  StateBackup& backup_;
  Frame* frame_;
  Stopwatch clock_;
  double next_ = kInterval;
};

}  // namespace respool
