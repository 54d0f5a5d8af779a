#pragma once

#include <string>

#include "tape/tape.h"

namespace respool {

// Why a call cannot replay, in words for the user.
struct FallbackReason {
  std::string reason;  // completes "... runs eager: "
  std::string advice;
  Site site;
  bool inherited = false;  // it holds for the parts of the model too, so they need not try
};

}  // namespace respool
