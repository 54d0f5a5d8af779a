#pragma once

#include <string_view>

#include "engine/lower/operands.h"

namespace respool {

// How an ATen op computes its result, rounding for rounding.
struct Formula {
  enum class Kind : uint8_t {
    Moves,       // copies, picks, fills or converts, which IEEE 754 defines
    Computes,    // must be checked against ATen
    PerChannel,  // likewise, and its other arguments run along dimension 1 of the first
    Whole,       // writes its own kernels, and must be checked at its own shape, on which ATen's order may depend
  };
  Kind kind;
  int (*element)(Operands&) = nullptr;
  void (*whole)(Operands&) = nullptr;
};

// The formula for an op's name without overload and trailing underscore, or null. Each of these tables has a file of
// its own.
const Formula* find_formula(std::string_view name);
const Formula* find_row_formula(std::string_view name);
const Formula* find_complex_formula(std::string_view name);

// For a copy that makes integers of floats, or 8-bit floats of anything else.
const Formula& narrowing_formula();

}  // namespace respool
