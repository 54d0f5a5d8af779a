#pragma once

#include <string_view>

#include "engine/operands.h"

namespace respool {

// How an ATen op computes one element, rounding for rounding.
struct Formula {
  enum class Kind : uint8_t {
    Moves,       // copies, fills or converts, which IEEE 754 defines
    Computes,    // must be checked against ATen
    PerChannel,  // likewise, and its other arguments run along dimension 1 of the first
  };
  Kind kind;
  int (*element)(Operands&);
};

// By the op's name without overload and trailing underscore. Null if there is none.
const Formula* find_formula(std::string_view name);

}  // namespace respool
