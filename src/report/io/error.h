#pragma once

#include <stdexcept>

namespace respool::report {

// Bad input. The message names the file, and the line where there is one.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace respool::report
