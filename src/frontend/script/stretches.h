#pragma once

#include "frontend/script/script.h"

namespace respool {

// A run of the body's instructions. One that reads no tensor's value can have a plan of its own, which holds whatever
// is read before or after it.
struct Stretch {
  size_t end;  // one past its last instruction
  bool may_have_plan = false;
  int64_t ops = 0;                // if it may
  std::vector<Register> inputs;   // but for the state
  std::vector<Register> outputs;  // what it makes and later instructions need
};

// Cuts the body around each read of a value and each branch on one. None if it has neither.
std::vector<Stretch> stretches_between_reads(const Script& script);

// Where each call has other sizes or numbers than the one before, finds the stretches that those leave alone. In
// decoding that is all but the concatenations and the attention.
class SteadyStretches {
 public:
  // For each register, a hash of the layout or the number that a run has given it.
  using Layouts = std::vector<size_t>;
  static size_t layout_of(PyObject* value);

  // Counts a call by the hash of its sizes and numbers. True if its layouts are wanted.
  bool wants_layouts(size_t sizes);
  // None until two calls have shown that most of the ops are steady.
  std::vector<Stretch> add(const Script& script, Layouts layouts);

 private:
  size_t last_sizes_ = 0;
  int64_t changes_in_a_row_ = 0;
  int64_t changes_ = 0;
  int64_t next_look_ = 0;  // a count of changes
  Layouts earlier_;        // of the call before, if they were wanted
};

}  // namespace respool
