#pragma once

#include <stdexcept>

namespace respool::weights {

// A checkpoint cannot be read, or does not fit the model. The message names the file and, if there is one, the tensor.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace respool::weights
