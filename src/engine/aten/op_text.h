#pragma once

#include "tape/tape.h"

namespace respool {

// An op's arguments as its schema orders them, given the text of each of its `args`. Defaults are left out.
std::string arguments_text(const Op& op, const std::vector<std::string>& tensors);

}  // namespace respool
