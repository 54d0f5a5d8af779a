#pragma once

#include <cstddef>

// Serves the Python methods that reach a paged weight's memory without an op, such as `data_ptr`, `numpy`, DLPack's,
// and those of a storage with which torch saves it or sends it to another process.
namespace respool {

// Installs the traps, for the rest of the process.
void trap_raw_access();

// A module's call. A weight whose pointer is taken during it, as for a Triton kernel, stays on the device to its end.
class RawAccessScope {
 public:
  RawAccessScope();
  RawAccessScope(const RawAccessScope&) = delete;
  RawAccessScope& operator=(const RawAccessScope&) = delete;
  ~RawAccessScope();

 private:
  size_t held_before_;
};

}  // namespace respool
