#pragma once

#include <string>

// Torch's functions and classes that make a tensor from no other. While their traps are held, a call that gives no
// device is shown to the audits, and gets the thread's default. No other op is touched.
namespace respool {

struct Factory {
  std::string name;  // "torch.zeros"
  bool takes_default;
};

// Once, when the engine loads.
void find_factories();

void hold_factory_traps();
void release_factory_traps();

}  // namespace respool
